// page_tokens.js: a reply as its tokens, each coloured by its probability, with what else the model might have said.

const $ = id => document.getElementById(id);
const scores = new WeakMap();  // a token's element -> its entry in logprobs

// A token is bytes, which need not be whole characters. Those that are not are spelt in hexadecimal.
function spell({token, bytes}) {
  try {
    const text = new TextDecoder("utf-8", {fatal: true, ignoreBOM: true}).decode(Uint8Array.from(bytes));
    return text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥") || token;
  } catch {
    return bytes.map(byte => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

// Tab stops at the first token of a text, and the arrow keys lead on from there.
function makeToken(text, score, isFirst) {
  const token = make("span", {className: "token", textContent: text, tabIndex: isFirst ? 0 : -1});
  if (!text || text[0] === "\n") token.dataset.mark = spell(score).replace(/^\\x.*/, "·");
  token.style.setProperty("--p", Math.exp(score.logprob).toFixed(3));
  scores.set(token, score);
  return token;
}

// A browser lays out a whole block again when its text changes. So each line is a block of its own, and a
// very long line is several: inline blocks, since those add no line break to the text when it is copied.
function appendToken(tokens, text, score) {
  if (!text && !score) return;
  const isFirst = !tokens.lastChild, line = tokens.lastChild ?? tokens.appendChild(make("div"));
  line.append(score ? makeToken(text, score, isFirst) : text);
  line.pieces = (line.pieces ?? 0) + 1;

  if (text.endsWith("\n")) {
    tokens.append(make("div"));
  } else if (line.pieces === 1000) {
    line.className = "cut";
    tokens.append(make("div", {className: "cut"}));
  }
}

function makeAlternative(candidate, isChosen) {
  const row = make("tr", {className: isChosen ? "chosen" : ""}), p = Math.exp(candidate.logprob);
  const percent = p < 1e-4 ? "<0.01%" : `${(100 * p).toFixed(2)}%`;
  row.append(make("td", {textContent: spell(candidate)}), make("td", {textContent: percent}));
  row.style.setProperty("--p", p.toFixed(3));
  return row;
}

// Shows what else the model might have said in a token's place. Any other element hides that again.
function showAlternatives(token) {
  const score = scores.get(token), table = $("alternatives");
  table.hidden = !score;
  if (!score) return;

  const isChosen = other => other.token === score.token, top = score.top_logprobs;
  table.replaceChildren(...(top.some(isChosen) ? top : [...top, score]).map(c => makeAlternative(c, isChosen(c))));

  const box = token.getBoundingClientRect(), below = box.bottom + 6, above = box.top - 6 - table.offsetHeight;
  table.style.left = `${Math.max(8, Math.min(box.left, innerWidth - table.offsetWidth - 8))}px`;
  table.style.top = `${below + table.offsetHeight < innerHeight ? below : above}px`;
}

function moveAmongTokens({key, target}) {
  const line = target.parentElement;
  if (key === "ArrowRight") (target.nextSibling ?? line.nextSibling?.firstChild)?.focus?.();
  if (key === "ArrowLeft") (target.previousSibling ?? line.previousSibling?.lastChild)?.focus?.();
}

for (const type of ["pointerover", "focusin"]) addEventListener(type, event => showAlternatives(event.target));
addEventListener("keydown", event => {
  if (event.key === "Escape") showAlternatives(null);
  if (scores.has(event.target)) moveAmongTokens(event);
});
$("chat").addEventListener("scroll", () => {
  if (!$("colours").checked) return;
  showAlternatives(document.querySelector(".token:focus") ?? document.querySelector(".token:hover"));
});
$("colours").onchange = () => document.body.classList.toggle("coloured", $("colours").checked);

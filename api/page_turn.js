// page_turn.js: one question and its reply, on the page.
//
// A turn is a plain record, which is what gets stored. A TurnView shows one, and adds each chunk of the stream to it.

function newTurn(question) {
  return {question, thought: "", answer: "", reasoning: 0, total: 0, speed: 0, ending: "unfinished"};
}

// Enter sends, and Shift makes it a new line. On a phone, which has no Shift to hold, it is always a new line.
function sendOnEnter(textarea, send) {
  textarea.addEventListener("keydown", event => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    send();
  });
}

// navigator.clipboard is missing on plain http from another host. The older command works everywhere.
function copyText(button, text) {
  const give = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const source = document.body.appendChild(make("textarea", {value: " ", readOnly: true, oncopy: give}));
  source.style.position = "fixed";
  source.select();  // some browsers copy only if something is selected
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  source.remove();

  button.focus({preventScroll: true});
  setTimeout(() => button.textContent = "Copy", 1500);
}

// The thought or the answer: as Markdown and, if it came with probabilities, as tokens too.
class Part {
  constructor(element, text, isScored) {
    this.markdown = new Markdown(element.appendChild(make("div", {className: "prose"})));
    this.markdown.write(text);
    this.tokens = isScored && element.appendChild(make("div", {className: "tokens", dir: "auto"}));
    element.classList.toggle("scored", isScored);
  }

  add(text, score) {
    this.markdown.write(text);
    if (this.tokens) appendToken(this.tokens, text, score);
  }
}

class TurnView {
  element = $("turn").content.firstElementChild.cloneNode(true);
  isLive = false;  // its reply is being written

  // askAgain takes a question to put in this turn's place.
  constructor(turn, askAgain, isScored = false) {
    this.turn = turn;
    this.thought = new Part(this.find(".thought"), turn.thought, isScored);
    this.answer = new Part(this.find(".answer"), turn.answer, isScored);
    this.fold = this.find("details");
    this.counts = this.find(".counts");
    this.find(".question").textContent = turn.question;

    this.fold.ontoggle = () => this.draw();
    this.find(".retry").onclick = () => askAgain(turn.question);
    this.element.onclick = ({target}) => {
      if (target.matches(".copy")) copyText(target, target.closest("figure")?.lastChild.textContent ?? turn.answer);
    };
    this.connectEditor(askAgain);
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  connectEditor(askAgain) {
    const field = this.find("textarea");
    const resend = () => field.value.trim() && askAgain(field.value);
    sendOnEnter(field, resend);
    this.find(".resend").onclick = resend;
    this.find(".edit").onclick = () => this.showEditor(true);
    this.find(".cancel").onclick = () => this.showEditor(false);
    this.find(".editor").onkeydown = event => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      this.showEditor(false);
    };
  }

  showEditor(isShown) {
    const field = this.find("textarea");
    if (this.find(".editor").hidden) field.value = this.turn.question;
    this.find(".editor").hidden = !isShown;
    this.find(".question").hidden = isShown;
    (isShown ? field : $("prompt")).focus();
  }

  // With logprobs, the server sends one chunk for each token: its score, and the text that it completed.
  add({choices: [choice], usage}) {
    const {turn} = this, score = choice?.logprobs?.content[0];
    const thought = choice?.delta.reasoning_content ?? "", answer = choice?.delta.content ?? "";
    turn.thought += thought;
    turn.answer += answer;
    turn.reasoning = usage.reasoning_tokens;
    turn.total = usage.completion_tokens;
    if (choice?.finish_reason) turn.ending = choice.finish_reason === "length" ? "cut off at the token limit" : "";

    const isThinking = turn.reasoning === turn.total;  // since thinking comes first
    this.thought.add(thought, isThinking && score);
    this.answer.add(answer, !isThinking && score);

    // The speed counts from the first token on. Less than a fifth of a second may be one burst.
    if (!turn.total) return;
    const now = performance.now() / 1000;
    this.start ??= now;
    if (now - this.start > 0.2) turn.speed = (turn.total - 1) / (now - this.start);
  }

  // A thought is not drawn while it is folded.
  draw() {
    const {reasoning, total, speed, ending} = this.turn;
    if (this.isLive && !total) return;
    this.fold.hidden = !reasoning;
    if (this.fold.open) this.thought.markdown.draw();
    this.answer.markdown.draw();

    const counts = [`${reasoning} reasoning`, `${total - reasoning} answer tokens`];
    if (speed) counts.push(`${speed.toFixed(1)} tok/s`);
    if (ending && !this.isLive) counts.push(ending);
    this.counts.textContent = counts.join(" · ");
  }
}

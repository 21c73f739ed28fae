// page_chat.js: the conversation and its controls.
//
// The address names the open chat after its #, so a reload, the back button and a second tab each find their own.
//
//   1. The view    2. Chats    3. Asking    4. Controls

let chat = newChat();  // the one on the page
let running = null;    // the AbortController of the reply being written
let following = true;  // the view keeps to the end, unless the reader has scrolled up

// ---- 1. The view ----

function showError(error) {
  $("error").textContent = `Error: ${error.message}`;
}

function clearNotices() {
  $("error").textContent = "";
  $("notice").textContent = "";
}

function showSettings(isShown) {
  $("settings").hidden = !isShown;
  $("unfold").ariaExpanded = isShown;
  $("list").ariaExpanded = false;  // on a phone it would cover them
}

function showRunning() {
  $("send").textContent = running ? "Stop" : "Send";
  $("chat").ariaBusy = Boolean(running);
}

async function showModel() {
  $("model").textContent = await modelName();
}

function scrollToEnd() {
  following = true;
  $("chat").scrollTop = $("chat").scrollHeight;
}

// One drawing serves all the tokens since the last. Where the browser is slow to lay it out, drawings get rarer.
function pacedDrawing(view) {
  let timer = null, pause = 0;
  const draw = () => {
    const start = performance.now();
    view.draw();
    if (following) scrollToEnd();
    pause = Math.max(30, 4 * (performance.now() - start));
    timer = null;
  };
  return () => timer ??= setTimeout(draw, pause);
}

function addView(turn, place, isScored) {
  const view = new TurnView(turn, question => ask(question, place), isScored);
  $("chat").append(view.element);
  return view;
}

// ---- 2. Chats ----

const titleOf = ({fault, turns}) => fault ? "Unreadable chat" : turns[0].question.trim().slice(0, 100);

function makeListEntry(listed) {
  const title = (unsaved.has(listed.id) ? "Not saved: " : "") + titleOf(listed), address = `#${listed.id}`;
  const link = make("a", {href: address, textContent: title, title, dir: "auto"});
  link.ariaCurrent = address === location.hash;
  link.addEventListener("click", () => $("list").ariaExpanded = false);
  const button = make("button", {textContent: "×", title: "Delete", ariaLabel: `Delete ${title}`});
  button.onclick = () => confirm(`Delete “${title}”?`) && deleteChat(listed.id);

  const entry = make("div");
  entry.append(link, button);
  return entry;
}

function showList() {
  const focused = $("chats").querySelector("a:focus")?.hash;
  $("chats").replaceChildren(...readAllChats().map(makeListEntry));
  [...$("chats").querySelectorAll("a")].find(link => link.hash === focused)?.focus();
  document.title = chat.turns.length ? `${titleOf(chat)} · ponder` : "ponder";
}

function showChat(shown) {
  chat = shown;
  $("chat").replaceChildren();
  chat.turns.forEach((turn, place) => addView(turn, place).draw());
  if (following) scrollToEnd();
  showList();
}

// Opens the chat that the address names, or a new one.
function openAddress() {
  running?.abort();
  clearNotices();
  following = true;
  const id = location.hash.slice(1), found = id && readChat(id);
  showChat(found && !found.fault ? found : newChat());

  // A chat has its own system prompt, and a new one takes the latest that was typed.
  if (chat.turns.length) $("system").value = chat.system;
  else restoreControl($("system"), "localStorage");

  if (id && !found) $("notice").textContent = "That chat was deleted, or is kept in another browser.";
  if (found?.fault) {
    $("notice").textContent = `This chat ${found.fault}, and cannot be opened. Above is what is stored.`;
    $("chat").append(make("p", {className: "unreadable", textContent: found.text}));
  }
}

function startChat() {
  if (location.hash) history.pushState(null, "", "#");
  openAddress();
  $("list").ariaExpanded = false;
  $("prompt").focus();
}

function nameInAddress() {
  const hash = chat.turns.length ? `#${chat.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", hash || "#");
}

function save(saved) {
  if (saved.isDeleted || !saved.turns.length) return;
  const outcome = writeChat(saved);
  if (outcome === "copied") $("notice").textContent = "Another tab has changed this chat, so it goes on as a copy.";
  if (outcome === "refused") {
    $("notice").textContent = "This chat is not saved: the browser's storage is full or turned off. " +
                              "Delete other chats to make room.";
  }
  if (saved === chat) nameInAddress();
}

function deleteChat(id) {
  eraseChat(id);
  if (id === chat.id) chat.isDeleted = true;  // its reply may still be ending
  if (location.hash === `#${id}`) startChat();

  // There may now be room for those that had none.
  clearNotices();
  for (const waiting of [...unsaved.values()]) save(waiting);
  showList();
  if (!$("prompt").matches(":focus")) ($("chats").querySelector("a") ?? $("prompt")).focus();
}

// Follows what another tab does to this chat, unless that would drop work. Then the next save makes a copy.
function followOtherTab({key}) {
  if (key && !key.startsWith(CHAT_PREFIX)) return;
  const isBusy = running || unsaved.has(chat.id) || $("chat").querySelector(".editor:not([hidden])");
  if (!isBusy && chat.turns.length) {
    const stored = readStored(chat.id);
    if (!stored) $("notice").textContent = "Another tab has deleted this chat. It is kept again if you go on with it.";
    else if (!stored.fault && stored.revision !== chat.revision) showChat(stored);
  }
  showList();
}

// ---- 3. Asking ----

function settingsAreValid() {
  if ($("settings").checkValidity()) return true;
  showSettings(true);
  return $("settings").reportValidity();
}

// Writes the reply into the last turn. The chat is saved each time that has grown by an eighth, in case of a crash.
async function receive(asked, view, signal) {
  const {turn} = view, drawSoon = pacedDrawing(view);
  let savedAt = 0;
  try {
    for await (const chunk of replyTo(asked, signal)) {
      view.add(chunk);
      drawSoon();
      if (turn.total < savedAt * 9 / 8 + 16) continue;
      savedAt = turn.total;
      save(asked);
    }
  } catch (error) {
    turn.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) showError(error);
  }
}

// With no token of a reply, all is put back as it was. A question that is then nowhere on the page goes in front of
// anything typed since.
function takeBack(asked, before, place) {
  const {question} = asked.turns[place], old = before.turns[place];
  if (!old || (asked !== chat && question !== old.question)) {
    $("prompt").value = [question, $("prompt").value].filter(Boolean).join("\n\n");
  }

  $("notice").textContent = "";
  before.chat.turns = before.turns;
  if (asked === before.chat && asked.turns.length) save(asked);
  else eraseChat(asked.id);

  if (asked !== chat) return;
  chat = before.chat;
  $("chat").replaceChildren(...before.elements);
  nameInAddress();
}

// Puts a question at a place in the chat, and gives the view of its turn.
function beginTurn(question, place) {
  clearNotices();
  const turns = [...chat.turns.slice(0, place), newTurn(question)];
  if (place < chat.turns.length - 1) {
    chat = newChat();
    history.pushState(null, "", `#${chat.id}`);
    $("notice").textContent = "This is a new chat. The one with the later turns is still in the list.";
  }
  chat.turns = turns;
  chat.system = $("system").value;
  save(chat);
  showList();

  // The thought is unfolded if the reader left the latest one so.
  const isUnfolded = Boolean([...$("chat").querySelectorAll("details:not([hidden])")].at(-1)?.open);
  for (const later of [...$("chat").children].slice(place)) later.remove();
  const view = addView(turns[place], place, $("colours").checked);
  view.fold.open = isUnfolded;
  scrollToEnd();
  return view;
}

async function ask(question, place) {
  if (running || !settingsAreValid()) return;
  if (place === chat.turns.length) $("prompt").value = "";
  if (!matchMedia("(pointer: coarse)").matches) $("prompt").focus();  // on a phone that would raise the keyboard
  const before = {chat, turns: chat.turns, elements: [...$("chat").children]};
  const view = beginTurn(question, place), asked = chat;

  running = new AbortController();
  view.isLive = true;
  showRunning();
  await receive(asked, view, running.signal);
  running = null;
  view.isLive = false;
  showRunning();

  view.draw();
  if (view.turn.total) save(asked);
  else takeBack(asked, before, place);
  if (following) scrollToEnd();
  showList();
}

function send() {
  if ($("prompt").value.trim()) ask($("prompt").value, chat.turns.length);
}

// ---- 4. Controls ----

function applySettings() {
  document.documentElement.dataset.theme = $("theme").value;
  $("effort").disabled = !$("thinking").checked;
  $("budget").disabled = !$("thinking").checked;
}

// This is the last moment that a phone is sure to give a page before it closes it.
function saveBeforeLeaving() {
  if (running) save(chat);
  saveControl($("prompt"), "sessionStorage");
  saveControl($("key"), "sessionStorage");
}

for (const control of [...$("settings").elements, $("thinking")]) {
  if (control.type === "number") control.placeholder = "default";
  restoreControl(control, "localStorage");
  control.oninput = () => {
    saveControl(control, "localStorage");
    applySettings();
  };
}

let lastTop = 0;
$("chat").onscroll = ({target: {scrollTop, scrollHeight, clientHeight}}) => {
  following = scrollHeight - scrollTop - clientHeight < 8 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
};

sendOnEnter($("prompt"), send);
$("prompt").onkeydown = event => {
  if (event.key !== "ArrowUp" || $("prompt").value || running) return;
  event.preventDefault();
  $("chat").lastChild?.querySelector(".edit")?.click();
};
$("send").onclick = () => running ? running.abort() : send();
$("new").onclick = startChat;
$("list").onclick = () => $("list").ariaExpanded = $("list").ariaExpanded === "false";
$("unfold").onclick = () => showSettings($("settings").hidden);
$("key").onchange = () => showModel().then(clearNotices, showError);

addEventListener("keydown", event => {
  if (event.key !== "Escape" || event.isComposing) return;
  if ($("list").ariaExpanded === "true") $("list").ariaExpanded = false;
  else running?.abort();
});
addEventListener("hashchange", openAddress);
addEventListener("storage", followOtherTab);
addEventListener("pagehide", saveBeforeLeaving);
addEventListener("visibilitychange", () => document.hidden && saveBeforeLeaving());
addEventListener("beforeunload", event => unsaved.size && event.preventDefault());

restoreControl($("prompt"), "sessionStorage");
restoreControl($("key"), "sessionStorage");
applySettings();
openAddress();
showModel().catch(showError);

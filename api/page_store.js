// page_store.js: chats and settings, in localStorage, which can be written even as a tab closes.
//
// Each chat is one entry, ponder.chat.ID, which holds JSON: {version, revision, updated, system, turns}.
// Nothing is written over that this tab has not seen. A chat that another tab has changed meanwhile is saved as a copy,
// one that cannot be read is left as it is, and one that does not fit stays in memory.

const CHAT_PREFIX = "ponder.chat.";
const CHAT_VERSION = 1;
const SETTING_PREFIX = "ponder.setting.v1.";

const unsaved = new Map();  // id -> a chat that the storage would not take

const randomName = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

// A browser may refuse even to name its storage. Then it counts as empty, and each chat as unsaved.
function unlessRefused(use, otherwise = null) {
  try {
    return use();
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    return otherwise;
  }
}

// ---- Chats ----

function newChat(turns = []) {
  return {id: randomName(), version: CHAT_VERSION, revision: "", updated: 0, system: "", turns};
}

const hasFieldsOf = (model, value) => Object.keys(model).every(key => typeof value?.[key] === typeof model[key]);

// A stored chat, or null if there is none. One that cannot be read has a `fault`, and its `text`.
function readStored(id) {
  const text = unlessRefused(() => localStorage.getItem(CHAT_PREFIX + id));
  if (text === null) return null;

  const unreadable = fault => ({id, updated: 0, fault, text});
  try {
    const chat = {...JSON.parse(text), id};
    if (chat.version > CHAT_VERSION) return unreadable("was stored by a newer ponder");
    const isWhole = hasFieldsOf(newChat(), chat) && chat.turns.every(turn => hasFieldsOf(newTurn(""), turn));
    return isWhole && chat.turns.length ? chat : unreadable("is damaged");
  } catch {
    return unreadable("is damaged");
  }
}

const readChat = id => unsaved.get(id) ?? readStored(id);

// The latest first.
function readAllChats() {
  const keys = unlessRefused(() => Object.keys(localStorage), []).filter(key => key.startsWith(CHAT_PREFIX));
  const ids = new Set([...keys.map(key => key.slice(CHAT_PREFIX.length)), ...unsaved.keys()]);
  return [...ids].map(readChat).filter(Boolean).sort((a, b) => b.updated - a.updated);
}

// Gives "saved", "copied" if the chat had to take a new id, or "refused".
function writeChat(chat) {
  unsaved.delete(chat.id);
  const stored = readStored(chat.id), isCopy = stored && stored.revision !== chat.revision;
  if (isCopy) chat.id = randomName();
  chat.updated = Date.now();

  const {id, ...record} = {...chat, revision: randomName()};
  const write = () => {
    localStorage.setItem(CHAT_PREFIX + id, JSON.stringify(record));
    chat.revision = record.revision;
    return isCopy ? "copied" : "saved";
  };
  const outcome = unlessRefused(write, "refused");
  if (outcome === "refused") unsaved.set(id, chat);
  return outcome;
}

function eraseChat(id) {
  unsaved.delete(id);
  unlessRefused(() => localStorage.removeItem(CHAT_PREFIX + id));
}

// ---- Settings ----

// Each control has an entry of its own, so two tabs do not undo each other's changes.
// `storage` is "localStorage", or "sessionStorage" for what should end with the tab.
function saveControl(control, storage) {
  const value = control.type === "checkbox" ? control.checked : control.value;
  unlessRefused(() => window[storage].setItem(SETTING_PREFIX + (control.name || control.id), value));
}

function restoreControl(control, storage) {
  const value = unlessRefused(() => window[storage].getItem(SETTING_PREFIX + (control.name || control.id)));
  if (value === null) return;
  if (control.type === "checkbox") control.checked = value !== "false";
  else control.value = value;
}

// page_markdown.js: Markdown to elements, as it arrives.
//
// Text is read a line at a time, and a finished line is never read or drawn again: all that the next one needs is
// the quotes and list items that are open, and the block inside them. The unfinished last line is drawn on trial, and
// taken back when more comes. A line has a greatest length, so a token costs no more as a reply grows.
//
// The model's words only ever become text nodes. HTML is not a part of this Markdown, and no image is loaded.
// It departs from CommonMark where models do: a line break is kept, indenting makes no code, and 2*3*4 is a product.
//
//   1. Code and maths in a line    2. Emphasis and links    3. Tables    4. Blocks

const MAX_LINE = 4000;      // characters. A longer line is read in pieces
const MAX_FORMULA = 16000;  // characters of one that spans lines
const MAX_NESTING = 16;     // of quotes and lists, and of emphasis

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// ---- 1. Code and maths in a line ----

const MATHS_CLOSERS = {"$": "$", "$$": "$$", "\\(": "\\)", "\\[": "\\]"};

// Whether the text between two dollar signs is maths. They may as well be those of two prices, or of a shell.
function isMaths(before, inside, after) {
  if (/\d/.test(before) || !inside.trim() || /^\)|`/.test(inside)) return false;
  const hasSigns = /[\\^_=]/.test(inside), hasWords = /[a-z]{3}|\s[a-z]{2}\s/.test(inside);
  const isProse = hasWords && !hasSigns, isJoined = /^[\w{]/.test(after);

  // After an amount, the second sign may well begin something else.
  if (/^\d/.test(inside) && (/(\s|\(|\*\*)$/.test(inside) || (isProse && inside.includes(" ")))) return false;
  if (inside !== inside.trim()) return !isJoined && !isProse;
  return !isJoined || /^(th|st|nd|rd|s)\b/.test(after);
}

// The place of the next `closer` that is neither escaped nor a part of a longer run of backticks, or -1.
function findCloser(text, start, closer) {
  const isCode = closer[0] === "`";
  for (let at = text.indexOf(closer, start); at >= 0; at = text.indexOf(closer, at + closer.length)) {
    const isFalse = isCode ? text[at - 1] === "`" || text[at + closer.length] === "`"
                           : text[at - 1] === "\\" && text[at - 2] !== "\\";
    if (!isFalse) return at;
  }
  return -1;
}

// The spans of a line in which Markdown's marks mean nothing. One that is not closed has no `end`.
function* literalSpans(text) {
  const openers = /`+|\$\$?|\\boxed\{|\\begin\{([a-zA-Z]+\*?)\}|\\./g;
  const missing = new Set();  // a closer that was not found once need not be looked for again

  for (let found; (found = openers.exec(text));) {
    const [opener, environment] = found, start = found.index, inside = openers.lastIndex;
    const isCode = opener[0] === "`", isBox = opener === "\\boxed{";
    const closer = isCode ? opener : isBox ? "}" : environment ? `\\end{${environment}}` : MATHS_CLOSERS[opener];
    if (!closer || missing.has(closer)) continue;

    // A bare \boxed or \begin is itself a part of the formula.
    const span = {start, opener, closer, isCode, isBare: isBox || Boolean(environment)};
    const close = isBox ? closingBrace(text, inside) : findCloser(text, inside, closer);
    if (close < 0) {
      missing.add(closer);
      yield span;
      continue;
    }

    const end = close + closer.length, source = span.isBare ? text.slice(start, end) : text.slice(inside, close);
    if (opener === "$" && !isMaths(text.charAt(start - 1), source, text.slice(end, end + 3))) continue;
    openers.lastIndex = end;
    yield {...span, end, source};
  }
}

// A formula that goes on in the next line. A stray $$ in the middle of a sentence begins none.
function findOpenFormula(text) {
  for (const span of literalSpans(text)) {
    if (span.end || span.isCode || span.closer === "}") continue;
    const isFirst = !text.slice(0, span.start).trim(), rest = text.slice(span.start + span.opener.length).trim();
    if (rest.startsWith("\\begin{") || (span.opener !== "$" && (isFirst || !rest))) return span;
  }
  return null;
}

function makeLiteral({opener, source, isCode}) {
  if (isCode) return make("code", {textContent: source.replace(/^ (.+) $/, "$1")});
  return makeFormula(source, /^(\$\$|\\\[|\\begin)/.test(opener));
}

// ---- 2. Emphasis and links ----

const ADDRESS = String.raw`(?:[^\s()<>]|\([^\s()<>]*\))`;  // one character of it, or a pair of brackets
const MARKS = new RegExp([
  String.raw`\\(?<escaped>[!-/:-@[-\x60{-~])`,
  String.raw`(?<run>\*+|_+|~+)`,
  String.raw`(?<label>!?\[)`,
  String.raw`\](?:\((?<target>${ADDRESS}*)(?: "[^"]*")?\))?`,
  String.raw`<(?<url>https?://[^\s<>]+)>`,
  String.raw`(?<bare>https?://(?:(?![\]"])${ADDRESS})+(?<![.,;:!?*_'~]))`,
].join("|"), "g");

function makeLink(address) {
  return make("a", {href: address, title: address, target: "_blank", rel: "noopener noreferrer"});
}

// The nodes of one line. A mark that may open something goes in as text, and is noted on a stack.
// If its closer comes, the nodes since then move into an element. If not, it is already what it should be.
class Inline {
  nodes = [];
  openers = [];

  constructor(text) {
    this.text = text;
    let at = 0;
    for (const span of literalSpans(text)) {
      if (!span.end) continue;
      this.addProse(at, span.start);
      const literal = makeLiteral(span);
      this.nodes.push(literal);
      at = span.end;
      if (literal.matches(".display") && text[at] === " ") at++;  // it would begin the next line
    }
    this.addProse(at, text.length);
  }

  addProse(start, end) {
    let at = start;
    for (const found of this.text.slice(start, end).matchAll(MARKS)) {
      const [mark] = found, {escaped, run, label, target, url, bare} = found.groups;
      this.nodes.push(this.text.slice(at, start + found.index));
      at = start + found.index + mark.length;

      if (escaped) this.nodes.push("()[]".includes(escaped) ? mark : escaped);  // it may be half of a formula
      else if (run) this.addRun(run, this.text[start + found.index - 1] ?? " ", this.text[at] ?? " ");
      else if (label) this.open("[", mark);
      else if (url || bare) this.addAddress(url ?? bare);
      else this.closeLink(mark, target);
    }
    this.nodes.push(this.text.slice(at, end));
  }

  open(kind, mark) {
    if (this.openers.length === MAX_NESTING) this.openers.shift();
    this.openers.push({kind, index: this.nodes.length});
    this.nodes.push(mark);
  }

  // Takes the latest opener of a kind off the stack, with any above it.
  take(kind) {
    const depth = this.openers.findLastIndex(opener => opener.kind === kind);
    return depth < 0 ? null : this.openers.splice(depth)[0];
  }

  // Moves what follows an opener into an element, which uses up `count` characters of the opener.
  wrap(opener, element, count) {
    element.append(...this.nodes.splice(opener.index + 1).filter(Boolean));
    this.nodes[opener.index] = this.nodes[opener.index].slice(count);
    if (this.nodes[opener.index]) this.openers.push(opener);
    this.nodes.push(element);
  }

  // A run of * or _ or ~ closes what it can, and the rest of it may open.
  addRun(run, before, after) {
    const kind = run[0], isMark = kind === "~" ? run.length === 2 : run.length <= 3;
    const canClose = isMark && /\S/.test(before) && !(kind === "_" && /[\p{L}\d]/u.test(after));
    const canOpen = isMark && /\S/.test(after) && !(kind === "_" ? /[\p{L}\d)\]}]/u : /[a-zA-Z\d)\]}]/).test(before);

    for (let opener; canClose && run && (opener = this.take(kind));) {
      const count = Math.min(2, run.length, this.nodes[opener.index].length);
      this.wrap(opener, make(kind === "~" ? "del" : count === 2 ? "strong" : "em"), count);
      run = run.slice(count);
    }
    if (run && canOpen) this.open(kind, run);
    else this.nodes.push(run);
  }

  // Only an address on the web or of mail makes a link. An image is a link to it.
  closeLink(mark, target = "") {
    const opener = this.take("[");
    if (!opener || !/^(https?:\/\/|mailto:)/i.test(target)) {
      this.nodes.push(mark);
      return;
    }
    const link = makeLink(target);
    this.wrap(opener, link, 2);
    if (!link.textContent) link.append(target);
  }

  addAddress(address) {
    const isInLabel = this.openers.some(opener => opener.kind === "[");
    this.nodes.push(isInLabel ? address : Object.assign(makeLink(address), {textContent: address}));
  }
}

function makeLine(tag, text, properties) {
  const element = make(tag, properties);
  element.append(...new Inline(text).nodes.filter(Boolean));
  return element;
}

// ---- 3. Tables ----

// Cuts a row at its bars, but for those that are escaped or lie in one of `spans`.
function cutAtBars(row, spans) {
  const cells = [];
  let start = 0, next = 0;
  for (const {index} of row.matchAll(/(?<!\\)\|/g)) {
    while (spans[next]?.end <= index) next++;
    if (spans[next]?.start < index || cells.length === MAX_COLUMNS) continue;
    if (index) cells.push(row.slice(start, index).trim());
    start = index + 1;
  }
  if (start < row.length) cells.push(row.slice(start).trim());
  return cells;
}

// Models do not escape the bars of $|x|$ or `a | b`. It shows when a row has too many cells.
function cellsOf(line, columns) {
  const row = line.trim(), cells = cutAtBars(row, []);
  return cells.length <= columns ? cells : cutAtBars(row, [...literalSpans(row)].filter(span => span.end));
}

// Each column's alignment, if this is the line under a table's head.
function readAlignments(line) {
  const cells = line.includes("|") ? cellsOf(line, Infinity) : [];
  if (!cells.length || !cells.every(cell => /^:?-+:?$/.test(cell))) return null;
  return cells.map(cell => !cell.endsWith(":") ? "l" : cell.startsWith(":") ? "c" : "r");
}

function makeTableRow(tag, line, alignments) {
  const row = make("tr");
  cellsOf(line, alignments.length).forEach((cell, column) => {
    const text = cell.replaceAll("\\|", "|").replace(/<br ?\/?>/g, "\n");  // a cell has no other way to break a line
    row.append(makeLine(tag, text, {className: alignments[column] ?? "l"}));
  });
  return row;
}

// ---- 4. Blocks ----

const QUOTE = /^ {0,3}>(?!=) ?/;
const ITEM = /^( *)(?:[-+*•]|(\d{1,3})[.)]) +(?=\S)/;
const RULE = /^ *([-*_=])(?: *\1){2,} *$/;
const HEADING = /^ *(#{1,6}) +(.*)/s;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
const RIGHT_TO_LEFT = /^\P{L}*[\p{sc=Arabic}\p{sc=Hebrew}]/u;

const indentOf = line => line.search(/[^ ]|$/);
const outdent = (line, most) => line.slice(Math.min(most, indentOf(line)));

// Where to cut a line that is too long: after a sentence or a word if one ends late enough, and never in a character.
function cutOf(line) {
  for (const gap of [". ", " "]) {
    const at = line.lastIndexOf(gap, MAX_LINE - gap.length);
    if (at > MAX_LINE / 2) return at + gap.length;
  }
  return line.codePointAt(MAX_LINE - 1) > 0xffff ? MAX_LINE - 1 : MAX_LINE;
}

class Markdown {
  unread = "";     // the unfinished line, and all that was written since the last drawing
  isDrawn = true;
  trial = null;    // what takes the unfinished line back: the state before it, and steps that undo its elements

  // The state. Its parts are replaced and never changed, so that a shallow copy keeps it.
  state = {
    containers: [],  // the open quotes and list items, outermost first
    block: null,     // the open paragraph, table, code or formula in the innermost
    line: null,      // the element that took the latest text
    isCut: false,    // that text was only a piece of its line
  };

  constructor(root) {
    this.root = root;
  }

  write(text) {
    this.unread += text;
    if (text) this.isDrawn = false;
  }

  draw() {
    if (this.isDrawn) return;
    this.isDrawn = true;

    // Take back the line that was unfinished.
    for (const undo of this.trial?.steps.reverse() ?? []) undo();
    this.state = this.trial?.state ?? this.state;
    this.trial = null;

    // Read the finished lines, for good.
    for (;;) {
      const ahead = this.unread.slice(0, MAX_LINE + 1), newline = ahead.indexOf("\n");
      if (newline < 0 && ahead.length <= MAX_LINE) break;
      const end = newline < 0 ? cutOf(ahead) : newline;
      this.read(ahead.slice(0, end));
      this.state.isCut = newline < 0;
      this.unread = this.unread.slice(newline < 0 ? end : end + 1);
    }

    // Read the rest on trial.
    this.trial = {state: {...this.state}, steps: []};
    if (this.unread) this.read(this.unread);
  }

  // The page changes only through these two, so that a trial can be undone.
  add(parent, node) {
    parent.append(node);
    this.trial?.steps.push(() => node.remove());
    return node;
  }

  replace(old, node) {
    old.replaceWith(node);
    this.trial?.steps.push(() => node.replaceWith(old));
  }

  get parent() {
    return this.state.containers.at(-1)?.element ?? this.root;
  }

  get isVerbatim() {
    return ["code", "formula"].includes(this.state.block?.kind);
  }

  read(text) {
    if (text.endsWith("\r")) text = text.slice(0, -1);
    if (this.state.isCut && this.state.line) return this.addPiece(text);
    if (!this.isVerbatim) text = text.replace(/^[ \t]+/, indent => indent.replaceAll("\t", "    "));

    const line = this.stayInContainers(text);
    this.state.line = null;
    if (this.state.block?.kind === "code") return this.addCode(line);
    if (this.state.block?.kind === "formula" && this.continuesFormula(line)) return this.addToFormula(line);
    this.addBlock(this.openContainers(line));
  }

  // A browser lays out a whole line again when it grows. An inline block spares it that, and is copied with no break.
  addPiece(text) {
    const {block, line} = this.state;
    if (block?.kind === "formula") this.state.block = null;  // it stays as it was written
    this.add(line, block?.kind === "code" ? new Text(text) : makeLine("span", text, {className: "cut"}));
  }

  // Closes the containers that a line is not in. Gives the line without the marks of those that it is in.
  stayInContainers(line) {
    const {containers} = this.state;
    for (const [depth, {isQuote, indent}] of containers.entries()) {
      const isInside = isQuote ? QUOTE.test(line) : this.isVerbatim || !line.trim() || indentOf(line) >= indent;
      if (!isInside) {
        this.state.containers = containers.slice(0, depth);
        this.state.block = null;
        break;
      }
      line = isQuote ? line.replace(QUOTE, "") : outdent(line, indent);
    }
    return line;
  }

  openContainers(line) {
    while (this.state.containers.length < MAX_NESTING && !RULE.test(line)) {
      const quote = QUOTE.exec(line), item = ITEM.exec(line);
      if (!quote && !item) break;
      const container = quote ? this.addQuote() : this.addItem(item, line);
      this.state.containers = [...this.state.containers, container];
      this.state.block = null;
      line = line.slice((quote ?? item)[0].length);
    }
    return line;
  }

  addQuote() {
    return {isQuote: true, element: this.add(this.parent, make("blockquote"))};
  }

  // An item shows the number that the model gave it. Two spaces more than its marker had put a line inside it.
  addItem([, spaces, number], line) {
    const tag = number ? "ol" : "ul", last = this.parent.lastChild;
    const dir = RIGHT_TO_LEFT.test(line) ? "rtl" : "ltr";  // "auto" would search all the items at each new one
    const list = last?.localName === tag ? last : this.add(this.parent, make(tag, {dir}));
    const element = this.add(list, make("li"));
    if (number) element.style.listStyleType = `"${number}. "`;  // with `value`, each would cost as much as the list
    return {element, indent: spaces.length + 2};
  }

  addBlock(line) {
    const {block} = this.state, fence = FENCE.exec(line), heading = HEADING.exec(line);
    const alignments = block?.kind === "paragraph" && block.source.includes("|") && readAlignments(line);
    this.state.block = null;
    if (this.state.containers.length) line = line.trimStart();

    if (!line.trim()) return;
    if (fence) this.openCode(fence);
    else if (heading) this.addHeading(heading);
    else if (RULE.test(line)) this.add(this.parent, make("hr"));
    else if (alignments) this.openTable(block, alignments);
    else if (block?.kind === "table" && line.includes("|")) this.addTableRow(block, line);
    else this.addText(block?.kind === "paragraph" ? block.element : null, line);
  }

  addHeading([, marks, text]) {
    this.state.line = this.add(this.parent, makeLine(`h${marks.length}`, text, {dir: "auto"}));
  }

  // A line of a paragraph, which may end in the beginning of a formula.
  addText(paragraph, text) {
    const element = paragraph ?? this.add(this.parent, make("p"));
    const open = findOpenFormula(text), source = text.slice(0, open?.start);
    let line = null;
    if (source.trim()) line = this.add(element, makeLine("span", source, {className: "line", dir: "auto"}));
    this.state.block = {kind: "paragraph", element, source, line};
    this.state.line = line;
    if (!open) return;

    // Until it is closed, it is shown as it was written.
    const written = text.slice(open.start);
    const draft = this.add(element, make("span", {className: "line tex", textContent: written}));
    this.state.block = {...open, kind: "formula", element, draft, source: written};
    this.state.line = draft;
  }

  // A formula that is never closed must not swallow the rest of the reply. It ends where prose follows a blank line.
  continuesFormula(line) {
    const {source, opener, closer} = this.state.block;
    if (source.length > MAX_FORMULA || FENCE.test(line)) return false;
    return !source.endsWith("\n") || !line.trim() || line.trim().startsWith(closer) || /^\s*\\/.test(line) ||
           source.trim() === opener;
  }

  addToFormula(line) {
    const {block} = this.state, close = findCloser(line, 0, block.closer);
    if (close < 0) {
      this.add(block.draft, new Text(`\n${line}`));
      this.state.block = {...block, source: `${block.source}\n${line.trim()}`};
      this.state.line = block.draft;
      return;
    }

    const end = close + block.closer.length, written = `${block.source}\n${line.slice(0, end)}`;
    const source = block.isBare ? written : written.slice(block.opener.length, -block.closer.length);
    this.replace(block.draft, makeFormula(source, true));
    this.addText(block.element, line.slice(end).trimStart());
  }

  // The last line of the paragraph turns out to be a table's head.
  openTable(paragraph, alignments) {
    this.replace(paragraph.line, new Text());
    const element = this.add(this.parent, make("div", {className: "table"})).appendChild(make("table"));
    element.append(makeTableRow("th", paragraph.source, alignments));
    this.state.block = {kind: "table", element, alignments};
  }

  addTableRow(table, line) {
    this.state.line = this.add(table.element, makeTableRow("td", line, table.alignments)).lastChild;
    this.state.block = table;
  }

  openCode([, indent, fence, language]) {
    const figure = this.add(this.parent, make("figure")), caption = make("figcaption");
    caption.append(make("span", {textContent: language.trim()}));
    caption.append(make("button", {className: "copy", textContent: "Copy", ariaLabel: "Copy the code"}));
    figure.append(caption);
    const element = figure.appendChild(make("pre")).appendChild(make("code"));
    this.state.block = {kind: "code", element, fence, indent: indent.length};
  }

  addCode(line) {
    const {element, fence, indent} = this.state.block, marks = line.trim();
    if (marks.startsWith(fence) && /^(`+|~+)$/.test(marks) && indentOf(line) < indent + 4) {
      this.state.block = null;
      return;
    }
    this.add(element, new Text((element.firstChild ? "\n" : "") + outdent(line, indent)));
    this.state.line = element;
  }
}

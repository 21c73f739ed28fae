// page_maths.js: TeX to MathML, which the browser lays out by itself.
//
// A formula is a grid of rows, a row is a list of atoms, and an atom may carry scripts and hold further grids.
// One recursive descent reads it, left to right. A command that is not known is shown as it was written, and so is
// a whole formula that cannot be read.
//
//   1. Symbols    2. Elements    3. Commands    4. The parser    5. A formula on the page

// ---- 1. Symbols ----

// "alpha α beta β" as a map from \alpha to α, and so on.
function commandTable(pairs) {
  return new Map([...pairs.matchAll(/(\S+) (\S+)/g)].map(([, name, value]) => [`\\${name}`, value]));
}

const commandSet = names => new Set(names.split(/\s+/).map(name => `\\${name}`));

const LETTERS = commandTable(`alpha α beta β gamma γ delta δ epsilon ϵ varepsilon ε zeta ζ eta η theta θ vartheta ϑ
  iota ι kappa κ lambda λ mu μ nu ν xi ξ pi π varpi ϖ rho ρ varrho ϱ sigma σ varsigma ς tau τ upsilon υ phi ϕ varphi φ
  chi χ psi ψ omega ω ell ℓ hbar ℏ imath ı jmath ȷ partial ∂`);
const UPRIGHT = commandTable(`Gamma Γ Delta Δ Theta Θ Lambda Λ Xi Ξ Pi Π Sigma Σ Upsilon Υ Phi Φ Psi Ψ Omega Ω
  infty ∞ nabla ∇ emptyset ∅ varnothing ∅ aleph ℵ Re ℜ Im ℑ forall ∀ exists ∃ nexists ∄ neg ¬ lnot ¬ angle ∠ degree °
  triangle △ square □ Box □ blacksquare ■ checkmark ✓ top ⊤ bot ⊥ prime ′ dagger † dots … ldots … dotsc … cdots ⋯
  dotsb ⋯ vdots ⋮ ddots ⋱ backslash \\ % % $ $ # # & & _ _`);
const OPERATORS = commandTable(`times × cdot ⋅ div ÷ pm ± mp ∓ ast ∗ star ⋆ circ ∘ bullet ∙ oplus ⊕ ominus ⊖ otimes ⊗
  odot ⊙ cup ∪ cap ∩ sqcup ⊔ setminus ∖ land ∧ wedge ∧ lor ∨ vee ∨ colon : bmod mod mod mod`);
const RELATIONS = commandTable(`le ≤ leq ≤ leqslant ⩽ ge ≥ geq ≥ geqslant ⩾ lt < gt > ne ≠ neq ≠ ll ≪ gg ≫ approx ≈
  equiv ≡ sim ∼ simeq ≃ cong ≅ propto ∝ coloneqq ≔ triangleq ≜ lesssim ≲ gtrsim ≳ prec ≺ succ ≻ preceq ⪯ succeq ⪰
  in ∈ notin ∉ ni ∋ subset ⊂ subseteq ⊆ subsetneq ⊊ supset ⊃ supseteq ⊇ mid ∣ nmid ∤ parallel ∥ perp ⊥ vdash ⊢
  models ⊨ therefore ∴ because ∵ to → rightarrow → gets ← leftarrow ← leftrightarrow ↔ Rightarrow ⇒ Leftarrow ⇐
  Leftrightarrow ⇔ implies ⟹ impliedby ⟸ iff ⟺ longrightarrow ⟶ longleftarrow ⟵ Longrightarrow ⟹ Longleftarrow ⟸
  Longleftrightarrow ⟺ mapsto ↦ hookrightarrow ↪ uparrow ↑ downarrow ↓ rightleftharpoons ⇌`);
const FENCES = commandTable(`{ { } } lbrace { rbrace } lbrack [ rbrack ] langle ⟨ rangle ⟩ lfloor ⌊ rfloor ⌋ lceil ⌈
  rceil ⌉ vert | lvert | rvert | | ‖ Vert ‖ lVert ‖ rVert ‖`);
const SUMS = commandTable("sum ∑ prod ∏ coprod ∐ bigcup ⋃ bigcap ⋂ bigoplus ⨁ bigotimes ⨂ bigvee ⋁ bigwedge ⋀");
const INTEGRALS = commandTable("int ∫ iint ∬ iiint ∭ oint ∮");
const ACCENTS = commandTable("hat ˆ widehat ˆ tilde ˜ widetilde ˜ bar ¯ vec → overrightarrow → dot ˙ ddot ¨ check ˇ");
const SPACES = commandTable(", 0.17em : 0.22em > 0.22em ; 0.28em ! 0em enspace 0.5em quad 1em qquad 2em");
const FUNCTIONS = commandSet(`sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh coth log ln lg exp det dim
  ker deg arg gcd lcm hom Pr`);
const LIMITS = commandSet("lim limsup liminf max min sup inf argmax argmin");  // their scripts go below them
const TEXTS = commandSet("text textrm textnormal textup textsf texttt textit textbf emph mbox");
const UNSEEN = commandSet(`displaystyle textstyle scriptstyle limits nolimits nonumber notag hline rm bf it
  small large Large mathop mathrel mathbin`);

// Unicode has a whole alphabet for each font: where its A and its 0 are, and the letters that it had elsewhere before.
const BOLD = {A: 0x1d400, zero: 0x1d7ce};
const SCRIPT = {A: 0x1d49c, older: "BℬEℰFℱHℋIℐLℒMℳRℛeℯgℊoℴ"};
const FONTS = new Map(Object.entries({
  "\\mathrm": {},
  "\\mathit": {A: 0x1d434, older: "hℎ"},
  "\\mathbf": BOLD,
  "\\boldsymbol": BOLD,
  "\\bm": BOLD,
  "\\mathcal": SCRIPT,
  "\\mathscr": SCRIPT,
  "\\mathbb": {A: 0x1d538, zero: 0x1d7d8, older: "CℂHℍNℕPℙQℚRℝZℤ"},
  "\\mathfrak": {A: 0x1d504, older: "CℭHℌIℑRℜZℨ"},
  "\\mathsf": {A: 0x1d5a0},
  "\\mathtt": {A: 0x1d670},
}));

// Each environment's fences, and how its columns are aligned: left, centre or right, in a pattern that repeats.
const ENVIRONMENTS = new Map(Object.entries({
  pmatrix: {open: "(", close: ")"},
  bmatrix: {open: "[", close: "]"},
  Bmatrix: {open: "{", close: "}"},
  vmatrix: {open: "|", close: "|"},
  Vmatrix: {open: "‖", close: "‖"},
  cases: {open: "{", columns: "l"},
  dcases: {open: "{", columns: "l"},
  aligned: {columns: "rl", isEquations: true},
  align: {columns: "rl", isEquations: true},
  split: {columns: "rl", isEquations: true},
  gather: {isEquations: true},
  gathered: {isEquations: true},
  equation: {isEquations: true},
}));

// ---- 2. Elements ----

function mathml(tag, children = [], attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  for (const child of children) element.append(child);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const mrow = (children, attributes) => mathml("mrow", children, attributes);
const mo = (text, attributes) => mathml("mo", [text], attributes);
const mtext = (text, attributes) => mathml("mtext", [text.replace(/\s/g, "\u00a0")], attributes);
const mspace = width => mathml("mspace", [], {width});

const TIGHT = {lspace: 0, rspace: 0};
const relation = text => mo(text, {class: "relation", stretchy: false});
const bracket = text => mo(text, {...TIGHT, stretchy: false});
const tallFence = text => mo(text, {...TIGHT, stretchy: true, symmetric: true});
const fenced = (open, inside, close) =>
  mrow([open ? tallFence(open) : mrow(), inside, close ? tallFence(close) : mrow()]);
const binomial = (n, k) => fenced("(", mathml("mfrac", [n, k], {linethickness: 0}), ")");

function inFont(character, {A, zero, older = ""}) {
  const code = character.codePointAt(0);
  if (/\d/.test(character)) return zero ? String.fromCodePoint(zero + Number(character)) : character;
  if (!A || !/[A-Za-z]/.test(character)) return character;
  if (older.includes(character)) return older[older.indexOf(character) + 1];
  return String.fromCodePoint(character < "a" ? A + code - 65 : A + 26 + code - 97);
}

// A grid of one cell needs no table.
function mtable(grid, {columns = "c", isEquations = false}) {
  if (grid.length === 1 && grid[0].length === 1) return mrow(grid[0][0]);
  const aligns = columns.match(/\|?[lcr]/g) ?? ["c"];

  const makeCell = (atoms, column) => {
    const align = aligns[column % aligns.length];
    const before = isEquations && align === "l" ? [mathml("mi")] : [];  // so that "&+ x" is a sum, not a sign
    return mathml("mtd", [...before, ...atoms], {class: align.replace("|", "ruled ")});
  };
  const rows = grid.map(cells => mathml("mtr", cells.map(makeCell)));
  return mathml("mtable", rows, isEquations ? {class: "equations", displaystyle: true} : {});
}

// ---- 3. Commands ----

const fraction = (tex, attributes) => mathml("mfrac", [tex.argument(), tex.argument()], attributes);
const styled = name => tex => mrow([tex.argument()], {class: name});
const labelledArrow = arrow => tex => mathml("mover", [mo(arrow, {stretchy: true}), tex.argument()]);
const brace = (tag, text) => tex => mathml(tag, [tex.argument(), mo(text, {stretchy: true})], {class: "limits"});

const stacked = tag => tex => {
  const script = tex.argument();
  return mathml(tag, [tex.argument(), script]);
};

// A colour, a label or a length is no part of what the formula says.
const dropped = width => tex => {
  tex.verbatim();
  return mspace(width);
};

// Those that take arguments, which each reads from the parser.
const COMMANDS = new Map(Object.entries({
  "\\frac": fraction,
  "\\dfrac": tex => fraction(tex, {displaystyle: true}),
  "\\cfrac": tex => fraction(tex, {displaystyle: true}),
  "\\tfrac": tex => fraction(tex, {displaystyle: false}),
  "\\binom": tex => binomial(tex.argument(), tex.argument()),
  "\\dbinom": tex => binomial(tex.argument(), tex.argument()),
  "\\tbinom": tex => binomial(tex.argument(), tex.argument()),
  "\\sqrt": tex => tex.root(),
  "\\boxed": styled("boxed"),
  "\\overline": styled("overline"),
  "\\underline": styled("underline"),
  "\\cancel": styled("struck"),
  "\\phantom": tex => mathml("mphantom", [tex.argument()]),
  "\\overset": stacked("mover"),
  "\\stackrel": stacked("mover"),
  "\\underset": stacked("munder"),
  "\\overbrace": brace("mover", "⏞"),
  "\\underbrace": brace("munder", "⏟"),
  "\\xrightarrow": labelledArrow("→"),
  "\\xleftarrow": labelledArrow("←"),
  "\\substack": tex => tex.argument(),
  "\\operatorname": tex => tex.operatorName(),
  "\\not": tex => relation(`${tex.argument().textContent}\u0338`.normalize()),
  "\\pmod": tex => mrow([mspace("0.5em"), bracket("("), mtext("mod "), tex.argument(), bracket(")")]),
  "\\tag": tex => mrow([mspace("2em"), mtext(`(${tex.verbatim()})`)]),
  "\\left": tex => tex.leftToRight(),
  "\\middle": tex => tallFence(tex.fence()),
  "\\begin": tex => tex.environment(),
  "\\color": dropped("0em"),
  "\\textcolor": dropped("0em"),
  "\\label": dropped("0em"),
  "\\hspace": dropped("1em"),
}));

// ---- 4. The parser ----

const TEX_TOKEN = /\s*(\\[a-zA-Z]+|\\.|\d+(?:\.\d+)?|.|$)/suy;
const ROW_ENDS = new Set(["", "}", "&", "\\\\", "\\end", "\\right"]);
const MAX_TEX_DEPTH = 40;  // of atoms in atoms, which bounds the stack
const MAX_COLUMNS = 64;    // of a matrix or a table, whose layout costs rows times columns

class Tex {
  at = 0;
  font = null;

  constructor(source, depth = 0) {
    this.source = source;
    this.depth = depth;
  }

  // Reads what a sticky pattern matches here, if it does.
  match(pattern) {
    pattern.lastIndex = this.at;
    const found = pattern.exec(this.source);
    if (found) this.at = pattern.lastIndex;
    return found;
  }

  next() {
    return this.match(TEX_TOKEN)[1];
  }

  peek() {
    TEX_TOKEN.lastIndex = this.at;
    return TEX_TOKEN.exec(this.source)[1];
  }

  accept(token) {
    const isThere = this.peek() === token;
    if (isThere) this.next();
    return isThere;
  }

  // The whole source, as a list of atoms.
  formula() {
    const grid = this.grid();
    if (this.peek()) throw new SyntaxError(`${this.peek()} closes nothing`);
    if (grid.length === 1 && grid[0].length === 1) return grid[0][0];
    return [mtable(grid, {columns: grid.some(cells => cells.length > 1) ? "rl" : "c", isEquations: true})];
  }

  // Rows of cells: & ends a cell, and \\ a row.
  grid() {
    const rows = [];
    do {
      this.match(/\[[\d.]+[a-z]{2}\]/y);  // as in \\[4pt]
      const cells = [this.row()];
      while (this.accept("&")) cells.push(this.row());
      if (cells.length > MAX_COLUMNS) throw new SyntaxError("too many columns");
      rows.push(cells);
    } while (this.accept("\\\\"));

    const last = rows.at(-1);
    if (rows.length > 1 && last.length === 1 && !last[0].length) rows.pop();
    return rows;
  }

  row(closer = "") {
    const atoms = [];
    for (let token = this.peek(); !ROW_ENDS.has(token) && token !== closer; token = this.peek()) {
      if (UNSEEN.has(token)) {
        this.next();
        continue;
      }
      const isScript = token === "^" || token === "_";
      const atom = isScript ? mrow() : this.atom(this.next());

      // After another operator, a minus is a sign and takes no space.
      const before = atoms.at(-1);
      const followsOperator = before?.localName === "mo" && !/[)\]}|‖⟩⌋⌉]/.test(before.textContent);
      if (followsOperator && /^([-+]|\\pm)$/.test(token)) atom.setAttribute("form", "prefix");
      atoms.push(this.withScripts(atom));
    }
    return atoms;
  }

  withScripts(base) {
    this.match(/\s*\\(no)?limits/y);
    const primes = this.match(/'+/y);
    if (primes) base = mrow([base, mathml("mi", ["′".repeat(primes[0].length)], {mathvariant: "normal"})]);
    if (this.match(/\s*\^\s*(\\circ\b|\{\\circ\})/y)) return mrow([base, mtext("°")]);

    // They may come in either order.
    let below = this.accept("_") && this.argument();
    const above = this.accept("^") && this.argument();
    below ||= this.accept("_") && this.argument();

    const tags = base.classList.contains("limits") ? ["munderover", "munder", "mover"] : ["msubsup", "msub", "msup"];
    if (below && above) return mathml(tags[0], [base, below, above]);
    if (below) return mathml(tags[1], [base, below]);
    return above ? mathml(tags[2], [base, above]) : base;
  }

  // A group or a single token. Of digits that is one: \frac12 is a half.
  argument() {
    if (ROW_ENDS.has(this.peek())) return mrow();
    return this.atom(this.match(/\s*(\d)/y)?.[1] ?? this.next());
  }

  // An argument that is not maths.
  verbatim() {
    if (!this.accept("{")) return this.next();
    const start = this.at, end = closingBrace(this.source, start);
    if (end < 0) throw new SyntaxError("a brace is not closed");
    this.at = end + 1;
    return this.source.slice(start, end);
  }

  atom(token) {
    if (this.depth === MAX_TEX_DEPTH) throw new SyntaxError("nested too deeply");
    this.depth++;
    const atom = token[0] === "\\" ? this.command(token) : this.character(token);
    this.depth--;
    return atom;
  }

  character(token) {
    if (token === "{") return this.group();
    if (token === "~") return mtext(" ");
    if (/\d/.test(token)) return this.identifier("mn", token + (this.match(/(,\d{3}(?!\d))+/y)?.[0] ?? ""));
    if (/\p{L}/u.test(token)) return this.identifier("mi", token);
    if ("()[]|/".includes(token)) return bracket(token);
    if ("=<>".includes(token)) return relation(token);
    if (".!?%'\"$#".includes(token)) return mtext(token);
    return mo({"-": "−", "*": "∗"}[token] ?? token);
  }

  identifier(tag, text) {
    if (!this.font) return mathml(tag, [text]);
    return mathml(tag, [[...text].map(character => inFont(character, this.font)).join("")], {mathvariant: "normal"});
  }

  command(name) {
    if (COMMANDS.has(name)) return COMMANDS.get(name)(this);
    if (LETTERS.has(name)) return this.identifier("mi", LETTERS.get(name));
    if (UPRIGHT.has(name)) return mathml("mi", [UPRIGHT.get(name)], {mathvariant: "normal"});
    if (OPERATORS.has(name)) return mo(OPERATORS.get(name));
    if (RELATIONS.has(name)) return relation(RELATIONS.get(name));
    if (FENCES.has(name)) return bracket(FENCES.get(name));
    if (SUMS.has(name)) return mo(SUMS.get(name), {class: "limits"});
    if (INTEGRALS.has(name)) return mo(INTEGRALS.get(name));
    if (SPACES.has(name)) return mspace(SPACES.get(name));
    if (FUNCTIONS.has(name) || LIMITS.has(name)) return this.namedFunction(name.slice(1), LIMITS.has(name));
    if (ACCENTS.has(name)) return mathml("mover", [this.argument(), mo(ACCENTS.get(name))], {accent: true});
    if (FONTS.has(name)) return this.argumentIn(FONTS.get(name));
    if (TEXTS.has(name)) return this.text(name);
    if (/^\\[bB]igg?[lrm]?$/.test(name)) return bracket(this.fence());
    if (/^\\\s$/.test(name)) return mtext(" ");
    return this.unknown(name);
  }

  // What follows "{". It may be a fraction in TeX's old spelling: {a \over b}.
  group() {
    const top = this.row("\\over");
    if (this.accept("\\over")) top.splice(0, top.length, mathml("mfrac", [mrow(top), mrow(this.row())]));

    const grid = this.grid();
    grid[0][0] = [...top, ...grid[0][0]];
    this.accept("}");
    return mtable(grid, {});
  }

  unknown(name) {
    const parts = [mtext(name, {class: "unknown"})];
    while (this.accept("{")) parts.push(bracket("{"), this.atom("{"), bracket("}"));
    return mrow(parts);
  }

  argumentIn(font) {
    const outer = this.font;
    this.font = font;
    const argument = this.argument();
    this.font = outer;
    return argument;
  }

  // Words, among which $ leads back into maths.
  text(name) {
    const parts = this.verbatim().split(/(?<!\\)\$/).map((part, i) => {
      if (i % 2) return mrow(new Tex(part, this.depth).formula());
      return mtext(part.replace(/\\[,; ]|~/g, " ").replace(/\\([$%&#_{}])/g, "$1"), {class: name.slice(1)});
    });
    return mrow(parts);
  }

  // It is set apart from its argument, unless that is in brackets.
  namedFunction(name, hasLimits) {
    const spaces = {lspace: "0.17em", rspace: ["(", "\\left"].includes(this.peek()) ? 0 : "0.17em"};
    return mo(name, hasLimits ? {...spaces, class: "limits", movablelimits: true} : spaces);
  }

  operatorName() {
    const hasLimits = this.accept("*");
    return this.namedFunction(this.verbatim().replaceAll("\\,", " "), hasLimits);
  }

  root() {
    if (!this.accept("[")) return mathml("msqrt", [this.argument()]);
    const index = mrow(this.row("]"));
    this.accept("]");
    return mathml("mroot", [this.argument(), index]);
  }

  // What follows \left, \right or \big. A full stop is none.
  fence() {
    const token = this.next();
    return FENCES.get(token) ?? {".": "", "<": "⟨", ">": "⟩"}[token] ?? token;
  }

  leftToRight() {
    const open = this.fence(), inside = mrow(this.row());
    return fenced(open, inside, this.accept("\\right") && this.fence());
  }

  environment() {
    const name = this.verbatim().replace("*", "");
    const layout = name === "array" ? {columns: this.verbatim()} : ENVIRONMENTS.get(name) ?? {};
    const table = mtable(this.grid(), layout);
    if (this.accept("\\end")) this.verbatim();
    return fenced(layout.open, table, layout.close);
  }
}

// The place of the brace that closes a group whose inside begins at `start`, or -1.
function closingBrace(text, start) {
  let depth = 1;
  for (let at = start; at < text.length; at++) {
    if (text[at] === "\\") at++;
    else if (text[at] === "{") depth++;
    else if (text[at] === "}") depth--;
    if (!depth) return at;
  }
  return -1;
}

// ---- 5. A formula on the page ----

// A browser breaks no line inside <math>. So a formula among words is several, with a cut after each relation.
function breakable(atoms) {
  const pieces = [mathml("math")];
  for (const atom of atoms) {
    const isAfterRelation = pieces.at(-1).lastChild?.classList.contains("relation");
    if (isAfterRelation) pieces.push(document.createElement("wbr"), mathml("math"));
    pieces.at(-1).append(atom);
  }
  return pieces;
}

function makeFormula(source, isDisplay) {
  const holder = document.createElement("span");
  holder.className = isDisplay ? "formula display" : "formula";
  try {
    const atoms = new Tex(source).formula();
    holder.append(...(isDisplay ? [mathml("math", atoms, {displaystyle: true})] : breakable(atoms)));
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    holder.classList.add("tex");
    holder.append(source);
  }
  return holder;
}

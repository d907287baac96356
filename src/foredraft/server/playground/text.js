// Drawing a model's text. It only ever becomes text nodes, never HTML. A part is { text, origins }.

// A fenced block, which runs to the end of the text while it is still being written.
const FENCED = /^([ \t]*)((`|~)\3{2,})([^`\n]*)(?:\n|$(?![^]))([^]*?)(?:\n?^[ \t]*\2\3*[ \t]*$|$(?![^]))/dgm;
const INLINE = /`(?<code>[^`\n]+)`(?!`)|(?<![\w*])\*\*(?<bold>[^\s*](?:[^*\n]*[^\s*])?)\*\*(?!\w)|^#{1,6} (?<heading>.+)/dgm;

export function clone(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

export function drawPlain(container, part) {
  container.replaceChildren(spans(part, 0, part.text.length));
}

// Draws fenced code, inline code, bold and headings. Blocks that have not changed stay, with any selection in them.
export function drawMarkdown(container, part) {
  const blocks = blocksOf(part.text);
  blocks.forEach((block, index) => {
    let element = container.children[index];
    if (element?.localName !== (block.fence ? "figure" : "p")) {
      const fresh = block.fence ? newFigure() : document.createElement("p");
      if (element) element.replaceWith(fresh);
      else container.append(fresh);
      element = fresh;
    }
    const extent = `${block.start} ${block.end}`;
    if (element.dataset.extent === extent) return;
    element.dataset.extent = extent;
    if (block.fence) drawCode(element, part, block);
    else element.replaceChildren(inline(part, block.start, block.end));
  });
  while (container.children.length > blocks.length) container.lastElementChild.remove();
}

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // That interface is missing from a page that another machine serves over plain HTTP.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
  }
  button.textContent = copied ? "Copied" : "Select it to copy";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function blocksOf(text) {
  const blocks = [];
  let position = 0;
  const addProse = (end) => {
    const prose = text.slice(position, end);
    if (prose.trim()) blocks.push({ start: position + prose.match(/^\n*/)[0].length, end: position + prose.trimEnd().length });
  };
  for (const match of text.matchAll(FENCED)) {
    addProse(match.index);
    const [start, end] = match.indices[5];
    blocks.push({ start, end, fence: { indent: match[1], language: match[4].trim() } });
    position = match.index + match[0].length;
  }
  addProse(text.length);
  return blocks;
}

function newFigure() {
  const figure = clone("code");
  const button = figure.querySelector("button");
  button.addEventListener("click", () => copy(figure.querySelector("code").textContent, button));
  return figure;
}

// A block inside a list is indented as far as its fence, and that indent is not part of the code.
function drawCode(figure, part, { start, end, fence }) {
  const lines = document.createDocumentFragment();
  for (const line of part.text.slice(start, end).split(/(?<=\n)/)) {
    lines.append(spans(part, start + (line.startsWith(fence.indent) ? fence.indent.length : 0), start + line.length));
    start += line.length;
  }
  figure.querySelector("figcaption span").textContent = fence.language || "code";
  figure.querySelector("code").replaceChildren(lines);
}

function inline(part, start, end) {
  const nodes = document.createDocumentFragment();
  let position = start;
  for (const match of part.text.slice(start, end).matchAll(INLINE)) {
    const { code, bold, heading } = match.indices.groups;
    const [from, to] = (code ?? bold ?? heading).map((index) => start + index);
    const element = document.createElement(code ? "code" : "strong");
    element.append(code ? spans(part, from, to) : inline(part, from, to));
    nodes.append(spans(part, position, start + match.index), element);
    position = start + match.index + match[0].length;
  }
  nodes.append(spans(part, position, end));
  return nodes;
}

// A span for each run of characters with one origin.
function spans({ text, origins }, start, end) {
  const nodes = document.createDocumentFragment();
  for (let next = start + 1; next <= end; next++) {
    if (next < end && origins[next] === origins[start]) continue;
    const span = document.createElement("span");
    nodes.append(Object.assign(span, { className: origins[start] ?? "", textContent: text.slice(start, next) }));
    start = next;
  }
  return nodes;
}

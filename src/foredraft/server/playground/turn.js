// One turn of the transcript: a message, its reply, and the same reply without speculation once it is compared.

import { clone, copy, drawMarkdown, drawPlain } from "./text.js";

const FEWEST_TOKENS_TO_TIME = 8;

export class Turn {
  element = clone("turn");
  #panes = new Map();

  constructor(message, reply, { onCompare, onAgain }) {
    this.message = message;
    this.reply = reply;
    this.#find(".asked").textContent = message;
    this.#find(".copy").addEventListener("click", ({ target }) => copy(reply.content, target));
    this.#find(".compare").addEventListener("click", () => onCompare(this));
    this.#find(".again").addEventListener("click", () => onAgain(this));
  }

  // This turn as messages of a later request.
  get history() {
    const { request, content, reasoning } = this.reply;
    if (!request.messages) return [];
    const answer = { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) };
    return [{ role: "user", content: this.message }, answer];
  }

  draw(reply) {
    if (!this.#panes.has(reply)) {
      this.#panes.set(reply, this.#find(".replies").appendChild(clone("reply")));
      this.#label();
    }
    const pane = this.#panes.get(reply);
    const { thought, answer } = reply.parts;
    pane.classList.toggle("drafted", reply.guesses > 0);
    drawThought(pane.querySelector(".thought"), thought, !answer.text && !reply.ended);
    const container = pane.querySelector(".answer");
    if (reply.request.messages) drawMarkdown(container, answer);
    else drawPlain(container.firstElementChild ?? container.appendChild(document.createElement("p")), answer);
    const { figures } = reply;
    for (const figure of pane.querySelectorAll("dd")) figure.textContent = figures[figure.dataset.figure];
  }

  // Offers what can be done with the reply. One that was stopped has no whole to compare with.
  finish() {
    const { request, finishReason } = this.reply;
    const ending = { length: ", cut off", null: ", unfinished" }[finishReason] ?? "";
    this.#find(".source").textContent = `${request.model}, seed ${request.seed}${ending}`;
    this.#find(".actions").hidden = false;
    this.#find(".compare").hidden = !finishReason;
  }

  // Why timing this reply against plain decoding would mislead, if it would.
  objection(model) {
    if (!this.reply.guesses && model?.speculative === false) {
      return "This model has no draft, so there is nothing to compare. Start the server without -d none to give it one.";
    }
    if (this.reply.tokens < FEWEST_TOKENS_TO_TIME || !this.reply.speed) {
      return "This reply is too short to time. Ask for a longer one, and compare that.";
    }
    if (!this.reply.guesses) {
      return "The draft made no guess in this reply, so it was decoded plainly already. Try code, or an edit of some text.";
    }
    return null;
  }

  verdictOn(plain) {
    const speeds = `${this.reply.figures.speed} tokens/s with speculation and ${plain.figures.speed} without`;
    if (plain.content === this.reply.content && plain.reasoning === this.reply.reasoning) {
      return `The same text, at ${speeds}: ${(this.reply.speed / plain.speed).toFixed(2)} times the speed.`;
    }
    return `The texts differ, at ${speeds}. Only the native backend with the default verifier promises one text for a seed.`;
  }

  conclude(verdict) {
    Object.assign(this.#find(".verdict"), { textContent: verdict, hidden: !verdict });
  }

  dropComparison() {
    for (const [reply, pane] of this.#panes) {
      if (reply === this.reply) continue;
      pane.remove();
      this.#panes.delete(reply);
    }
    this.#label();
    this.conclude("");
  }

  #label() {
    for (const [reply, pane] of this.#panes) {
      const textContent = reply === this.reply ? "With speculation" : "Without speculation";
      Object.assign(pane.querySelector("h2"), { textContent, hidden: this.#panes.size < 2 });
    }
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

function drawThought(fold, thought, thinking) {
  fold.hidden = !thought.text.trim();
  fold.querySelector("summary").textContent = thinking ? "Thinking…" : "Thoughts";
  const body = fold.querySelector("div");
  if (body.textContent.length !== thought.text.length) drawPlain(body, thought);
}

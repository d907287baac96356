// One streamed reply: its text, where each character came from, and its figures.

import { streamChoices } from "./api.js";

export class Reply {
  reasoning = "";
  content = "";
  finishReason = null;
  ended = false;
  tokens = 0;
  decodingSeconds = 0;
  #counts = { accepted: 0, corrected: 0, bonus: 0 };
  #passes = 0;
  #first = null;
  #spelt = ""; // the tokens' own text, with any tags around the thought
  #origins = []; // for each character of that

  constructor(request) {
    this.request = request;
  }

  async stream(key, signal, onChange) {
    try {
      for await (const choice of streamChoices(this.request, key, signal)) {
        this.reasoning += choice.delta?.reasoning_content ?? "";
        this.content += choice.delta?.content ?? choice.text ?? "";
        this.finishReason = choice.finish_reason;
        if (choice.origins?.length) this.#addPass(choice.origins, performance.now() / 1000);
        if (this.tokens) onChange();
      }
    } finally {
      this.ended = true;
    }
  }

  get guesses() {
    return this.#counts.accepted + this.#counts.corrected;
  }

  // Tokens a second after the first pass. Loading the model and reading the prompt, cached or not, are left out.
  get speed() {
    return this.decodingSeconds ? (this.tokens - this.#first.tokens) / this.decodingSeconds : null;
  }

  get figures() {
    return {
      speed: this.speed?.toFixed(1) ?? "–",
      acceptance: this.guesses ? `${Math.round((100 * this.#counts.accepted) / this.guesses)}%` : "–",
      yield: (this.tokens / this.#passes).toFixed(2),
      tokens: this.tokens,
    };
  }

  // The thought and the answer, each with the origin of every character where it can be found among the tokens.
  get parts() {
    const find = (text, before) => {
      const start = this.#spelt.lastIndexOf(text, before - text.length);
      return { text, start, origins: start < 0 ? [] : this.#origins.slice(start, start + text.length) };
    };
    const answer = find(this.content, Infinity);
    return { answer, thought: find(this.reasoning, answer.start < 0 ? Infinity : answer.start) };
  }

  #addPass(tokens, seconds) {
    for (const { text, origin } of tokens) {
      this.#spelt += text;
      this.#origins.push(...Array(text.length).fill(origin));
      this.#counts[origin]++;
    }
    this.tokens += tokens.length;
    this.#passes++;
    this.#first ??= { tokens: this.tokens, seconds };
    this.decodingSeconds = seconds - this.#first.seconds;
  }
}

// The page's state, and what its controls do.

import { listModels } from "./api.js";
import { Reply } from "./reply.js";
import { Turn } from "./turn.js";

const $ = (id) => document.getElementById(id);
const key = () => $("key").value.trim();
const number = (id, blank) => ($(id).value ? $(id).valueAsNumber : blank);

let turns = [];
let models = new Map();
let inProgress = null; // an AbortController

const isChatless = () => models.get($("model").value)?.chat_template === false;

function say(message, problem = false) {
  following(() => ($("status").textContent = message));
  $("status").classList.toggle("problem", problem);
}

function report(error) {
  if (error.code === "key") {
    $("key-field").hidden = false;
    $("key").focus();
  }
  if (error.code === "model_not_found") {
    models.clear(); // the server was started again with others, so the next attempt lists them first
    return say("That model is no longer served. Send again, to use one that is.", true);
  }
  const tooLong = error.code === "context_length_exceeded" && turns.length;
  say(error.message + (tooLong ? ". Clear starts a new conversation." : ""), true);
}

function showControls() {
  const busy = Boolean(inProgress);
  $("generate").hidden = busy;
  $("stop").hidden = !busy;
  $("clear").disabled = busy || !turns.length;
  for (const button of document.querySelectorAll(".compare, .again")) button.disabled = busy;

  const chatless = isChatless();
  const chat = $("mode").querySelector("[value=chat]");
  if (chat.disabled !== chatless) $("mode").value = chatless ? "text" : "chat";
  chat.disabled = chatless;
  $("effort").disabled = $("system").disabled = $("mode").value === "text";
  $("generate").textContent = $("mode").value === "chat" ? "Send" : "Continue";
  $("prompt").placeholder = $("mode").value === "chat" ? "Write a message" : "Write the start of a text";
}

function introduceModel() {
  showControls();
  if (inProgress) return;
  const chatless = isChatless();
  if (chatless && $("prompt").value === $("prompt").defaultValue) $("prompt").value = "Once upon a time";
  say(chatless ? "This model has no chat template, so it continues your text." : "");
}

async function loadModels() {
  const cards = await listModels(key());
  const chosen = $("model").value;
  models = new Map(cards.map((card) => [card.id, card]));
  $("model").replaceChildren(...cards.map(({ id }) => new Option(id, id, false, id === chosen)));
  $("model").hidden = false;
  if (document.activeElement === $("key")) $("prompt").focus();
  $("key-field").hidden = true;
}

async function connect() {
  try {
    await loadModels();
    introduceModel();
  } catch (error) {
    report(error);
  }
}

// Runs one piece of work at a time, which Stop can end.
async function attempt(work) {
  if (inProgress) return;
  inProgress = new AbortController();
  showControls();
  try {
    await work();
  } catch (error) {
    if (inProgress.signal.aborted) say("Stopped.");
    else report(error);
  } finally {
    inProgress = null;
    showControls();
  }
}

// Changes the transcript, and keeps its end in view unless the reader has scrolled away.
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Streams a reply into a turn, drawing at most once a frame.
async function stream(turn, reply) {
  let frame = 0;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = 0;
    following(() => turn.draw(reply));
  };
  try {
    await reply.stream(key(), inProgress.signal, () => (frame ||= requestAnimationFrame(draw)));
  } finally {
    if (reply.tokens) draw();
  }
}

function requestFor(message, earlier) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const chat = {
    messages: [...system, ...earlier.flatMap((turn) => turn.history), { role: "user", content: message }],
    reasoning_format: "separate",
    reasoning_effort: $("effort").value || undefined,
  };
  return {
    model: $("model").value,
    ...($("mode").value === "chat" ? chat : { prompt: message }),
    temperature: number("temperature"),
    max_tokens: number("max-tokens", -1),
    seed: number("seed", Math.floor(Math.random() * 1e6)),
    stream: true,
    origins: true,
  };
}

// Adds a turn, in place of `replaced` if that is given. Until the first token, a failure changes nothing.
async function answer(message, replaced) {
  const earlier = turns.filter((turn) => turn !== replaced);
  const turn = new Turn(message, new Reply(requestFor(message, earlier)), {
    onCompare: (turn) => attempt(() => compare(turn)),
    onAgain: (turn) => attempt(() => answer(turn.message, turn)),
  });
  replaced?.element.remove();
  $("transcript").append(turn.element);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  say("Generating…");
  try {
    await stream(turn, turn.reply);
  } finally {
    if (turn.reply.tokens) {
      turns = [...earlier, turn];
      following(() => turn.finish());
    } else {
      turn.element.replaceWith(...(replaced ? [replaced.element] : []));
    }
  }
  sayHowItEnded(turn.reply);
}

function sayHowItEnded({ finishReason, tokens, content, request }) {
  if (finishReason !== "length") {
    say(content ? "Finished." : "Finished: the model ended its reply without an answer.");
  } else if (tokens === request.max_tokens) {
    say(`Cut off at the limit of ${tokens} tokens. Raise Max tokens under Settings, then press Again.`, true);
  } else {
    say("Cut off, as the context is full. Press Clear, or start the server with a larger --max-context.", true);
  }
}

async function send() {
  if (!models.size) await loadModels();
  showControls();
  const [message, before] = [$("prompt").value, turns];
  $("prompt").value = "";
  try {
    await answer(message).catch((error) => {
      // A model that was not loaded yet could not say so in advance.
      if (error.code !== "no_chat_template") throw error;
      models.get($("model").value).chat_template = false;
      showControls();
      return answer(message);
    });
  } finally {
    if (turns === before) $("prompt").value = [message, $("prompt").value].filter(Boolean).join("\n");
  }
}

async function compare(turn) {
  const { request, guesses } = turn.reply;
  if (!guesses) await loadModels(); // whether a model has a draft is known only once it is loaded
  turn.dropComparison();
  const objection = turn.objection(models.get(request.model));
  const plain = new Reply({ ...request, lookahead: 0 });
  if (!objection) {
    say("Generating the same reply without speculation…");
    await stream(turn, plain).catch((error) => {
      turn.dropComparison();
      throw error;
    });
  }
  following(() => turn.conclude(objection ?? turn.verdictOn(plain)));
  say(objection ? "Nothing to compare." : "Compared.");
}

function clear() {
  turns = [];
  $("transcript").replaceChildren();
  introduceModel();
  $("prompt").focus();
}

function sendOnEnter(event) {
  const wantsNewLine = event.shiftKey || (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey);
  if (event.key !== "Enter" || event.isComposing || wantsNewLine) return;
  event.preventDefault();
  $("form").requestSubmit();
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(send);
});
// A browser cannot point at a bad value while it is folded away.
$("settings").addEventListener("invalid", () => ($("settings").open = true), true);
$("prompt").addEventListener("keydown", sendOnEnter);
$("stop").addEventListener("click", () => inProgress.abort());
$("clear").addEventListener("click", clear);
$("model").addEventListener("change", introduceModel);
$("mode").addEventListener("change", showControls);
$("key").addEventListener("change", connect);
$("key").addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault(); // which would send the message too
  connect();
});
$("prompt").select();
connect();

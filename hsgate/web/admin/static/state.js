// What the page knows, and how that changes. The address says which view is shown.
import { Silence, Unauthorized, get, post, token } from "./gate.js";

const REFRESH_MS = 1500;
const STALE_MS = 4000;
const SHOWN_MS = { applied: 15_000, refused: 30_000, unanswered: 30_000 };
const PAGE = 25, NEWEST = 5;

export const state = {
  route: {},
  typed: "", // In the search box.
  status: null,
  history: null,
  span: "day", // Of the chart.
  pointAt: null, // The time of the chart's point whose values are shown.
  found: null, // The answer to the search.
  lists: {}, // By name: a page of the API, for this route.
  outcomes: new Map(), // By the thing acted on.
  texts: new Map(), // By write, where its text has been asked for.
  dialog: null,
  problem: "", // Why the last refresh failed.
  tokenProblem: "",
  locked: false, // Even the counts need the token.
  answeredAt: 0,
  pauseFor: "3600",
};
export const isStale = () => Boolean(state.problem) || (state.answeredAt > 0 && !document.hidden && Date.now() > state.answeredAt + STALE_MS);
export const isSignedIn = () => Boolean(state.status?.banks);

let draw, timer, earlierToken, latest = 0, latestSearch = 0;

export function update(changes = {}) {
  Object.assign(state, changes);
  draw();
}

export function start(drawing) {
  draw = drawing;
  addEventListener("hashchange", navigate);
  document.addEventListener("visibilitychange", () => {
    if (document.hidden) return;
    state.answeredAt &&= Date.now(); // A hidden tab asks nothing, so its silence says nothing of the gate.
    refresh();
  });
  token.shareBetweenTabs(refresh);
  setInterval(draw, 500); // A frozen gate causes no event.
  navigate();
}

function navigate() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (address.has("token")) {
    useToken(address.get("token"));
    address.delete("token");
    history.replaceState(null, "", address.size ? `#${address}` : location.pathname);
  }
  // Within one place the lists stay until the new ones come, and with them whatever has the focus.
  const route = withoutBadCursors(Object.fromEntries(address)), isNewSearch = route.q !== state.route.q || route.bank !== state.route.bank;
  const isSamePlace = route.bank === state.route.bank && route.document === state.route.document;
  update({ route, typed: route.q ?? "", lists: isSamePlace ? state.lists : {}, outcomes: new Map(), texts: new Map(), dialog: null });
  if (isNewSearch && isSignedIn()) find();
  refresh();
}

// Only the list of banks is paged by name.
function withoutBadCursors(route) {
  const isCursor = (name) => name.endsWith("_after") || (name === "after" && route.bank);
  return Object.fromEntries(Object.entries(route).filter(([name, value]) => !isCursor(name) || /^\d{1,15}$/.test(value)));
}

// A search asks Hindsight, so it is not repeated with each refresh. The key is used once, and is not kept.
export async function find(key) {
  const { q, bank } = state.route, mine = ++latestSearch;
  update({ found: null });
  if (!q) return;
  const found = await post("find", { q, bank, key }, 30).catch((error) => ({ items: [], notes: [], error: error.message }));
  if (mine === latestSearch) update({ found });
}

export function showSpan(span) {
  Object.assign(state, { span, pointAt: null });
  refresh();
}

function useToken(typed) {
  const valid = /^[\w-]+$/.test(typed.trim());
  state.tokenProblem = valid ? "" : "That is not a token: it holds quotes, spaces or other characters that no token has.";
  if (!valid) return;
  earlierToken = token.get();
  token.set(typed.trim());
}

export function signIn(typed) {
  useToken(typed);
  refresh();
}

// A link with an old token must not sign out a tab that has the present one. Returns whether there is one to try.
function goBackToEarlierToken() {
  const earlier = earlierToken;
  earlierToken = null;
  if (earlier) token.set(earlier);
  return Boolean(earlier);
}

function signOut() {
  if (token.get()) state.tokenProblem = "The gate does not accept that token. It may have been changed.";
  token.clear();
  Object.assign(state, { lists: {}, found: null, texts: new Map(), dialog: null });
}

function requestsFor({ bank, document, q, after, aside_after, documents_after, newest_after }) {
  const withFates = { bank, document, ended: true, newest: true, preview: true };
  if (document) return { writes: ["writes", { ...withFates, after }], documents: ["documents", { bank, document }] };
  const aside = ["writes", { bank, set_aside: true, after: aside_after, q, preview: true }];
  const newest = !q && { newest: ["writes", { ...withFates, after: newest_after, limit: newest_after ? PAGE : NEWEST }] };
  if (bank) return { aside, ...newest, documents: ["documents", { bank, q, after }] };
  return { aside, ...newest, banks: ["banks", { q, after }], ...(q && { documents: ["documents", { q, after: documents_after }] }) };
}

async function load() {
  const status = await get("status");
  const requests = Object.entries(status.banks ? requestsFor(state.route) : {});
  const [history, ...pages] = await Promise.all([
    state.route.bank ? state.history : get("history", { span: state.span }),
    ...requests.map(([, [path, values]]) => get(path, { limit: PAGE, ...values })),
  ]);
  return { status, history, lists: Object.fromEntries(requests.map(([name], n) => [name, pages[n]])) };
}

async function refresh() {
  const mine = ++latest;
  clearTimeout(timer);
  try {
    const loaded = await load();
    if (mine !== latest) return;
    if (!loaded.status.banks && goBackToEarlierToken()) return refresh();
    if (!loaded.status.banks) signOut();
    else if (!isSignedIn()) find();
    forgetOldOutcomes(loaded.status);
    update({ ...loaded, lists: withRowsActedOn(loaded.lists), problem: "", answeredAt: Date.now() });
  } catch (error) {
    if (mine !== latest) return;
    if (error instanceof Unauthorized) {
      if (goBackToEarlierToken()) return refresh();
      signOut();
      update({ status: null, history: null, problem: "", answeredAt: 0, locked: true });
    } else update({ problem: error.message });
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
}

// For each action: whether what its answer said is still true.
const STILL_TRUE = {
  pause: (status) => status.paused,
  resume: (status) => !status.paused,
  flush: (status, answer) => status.flushing || !answer.sends,
  retry: (status, answer) => status.counts.set_aside <= answer.set_aside,
  release: (status, answer) => !answer.left || status.stuck.length > 0,
};

function forgetOldOutcomes(status) {
  const focused = document.activeElement?.closest("[data-key]")?.dataset.key;
  for (const [key, outcome] of state.outcomes) {
    const { kind, at, path, answer } = outcome;
    if (STILL_TRUE[path]?.(status, answer) === false) outcome.text = "";
    if (Date.now() > at + SHOWN_MS[kind] && !(kind === "applied" && key === focused)) state.outcomes.delete(key);
  }
}

export const keyOf = (row) => JSON.stringify(row.write ?? [row.bank, row.document]);

// A row that an action has removed stays for a while, so that its outcome is beside it and no other row moves under the pointer.
function withRowsActedOn(lists) {
  for (const [name, page] of Object.entries(lists).filter(([name]) => name !== "newest")) {
    const present = new Set(page.items.map(keyOf));
    (state.lists[name]?.items ?? []).forEach((row, place) => {
      if (!present.has(keyOf(row)) && state.outcomes.has(keyOf(row))) page.items.splice(place, 0, { ...row, gone: true });
    });
  }
  return lists;
}

// Runs one request for the thing named `key`, and keeps its outcome. `then` takes the answer in place of showing it.
export async function act(key, request, then, path) {
  if (state.outcomes.get(key)?.kind === "working") return;
  const note = (kind, text, more) => state.outcomes.set(key, { kind, text, at: Date.now(), ...more });
  note("working", "Working…");
  update({ dialog: null });
  try {
    const answer = await request();
    if (then) {
      state.outcomes.delete(key);
      return then(answer);
    }
    const nothing = answer.changed === 0 || answer.sends === false;
    note(nothing || answer.left || answer.moved_on ? "refused" : "applied", nothing ? `Not applied. ${answer.text}` : answer.text, { path, answer });
  } catch (error) {
    if (error instanceof Silence) note("unanswered", path ? "No answer from the gate. It may have been applied." : error.message);
    else note("refused", `Not applied. ${error.message}`);
  }
  update();
  refresh();
}

export const send = (key, path, values) => act(key, () => post(path, values), null, path);

export function askToDrop(key, chosen) {
  const { route } = state;
  act(key, () => post("drop", { ...chosen, dry_run: true }), ({ writes, question, text }) => {
    if (state.route !== route) return; // The operator has gone on to another view.
    if (!writes) state.outcomes.set(key, { kind: "refused", text, at: Date.now() });
    update({ dialog: writes ? { kind: "drop", key, text, chosen: { ...chosen, question } } : null });
  });
}

export function toggleText(row) {
  if (state.texts.delete(row.write)) return update();
  const one = { bank: row.bank, document: row.document, after: row.write - 1, limit: 1, content: true };
  act(keyOf(row), () => get("writes", one), ({ items: [found] }) => {
    state.texts.set(row.write, found?.write === row.write ? found.content_text : "It has left the queue.");
    update();
  });
}

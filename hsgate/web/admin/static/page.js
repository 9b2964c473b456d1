// Everything shown is set as text, never as markup: ids and errors come from clients.
const HOUR = 3600;
const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function scaled(value, units) {
  const [name, length] = units.find(([, length]) => value >= length) ?? units.at(-1);
  return `${Number((value / length).toFixed(length === 1 ? 0 : 1))} ${name}`;
}
const duration = (seconds) => scaled(seconds, [["d", 24 * HOUR], ["h", HOUR], ["min", 60], ["s", 1]]);
const size = (bytes) => scaled(bytes, [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]]);
const clock = (at, timeZone) =>
  new Date(at * 1000).toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit", timeZone });

async function call(path, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
  });
  if (response.status === 401) $("sign-in").hidden = false;
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

function say(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

async function act(path, body = {}) {
  try {
    const { left } = await call(path, body);
    say("notice", left ? "Not retried: it would overwrite newer content. Export or drop it from the command line." : "");
  } catch (error) {
    say("notice", error.message);
  }
  await refresh();
}

function showStrip({ now, windows, timezone }) {
  const start = now - 6 * HOUR;
  const percent = (at) => Math.min(Math.max((at - start) / (24 * HOUR), 0), 1) * 100;
  const place = (node, from, to) => {
    node.style.left = `${percent(from)}%`;
    if (to) node.style.width = `${percent(to) - percent(from)}%`;
    return node;
  };
  const spans = windows.map((span) => place(element("div", { className: "window" }), span.start, span.end));
  $("strip").replaceChildren(...spans, place(element("div", { className: "now" }), now));
  const named = windows.map((span) => `${clock(span.start, timezone)} to ${clock(span.end, timezone)}`);
  $("strip").ariaLabel = `Windows: ${named.join(", ") || "none"}`;

  const labels = [];
  for (let at = Math.ceil(start / 900) * 900 + 1800; at < start + 23.5 * HOUR; at += 900) {
    const time = clock(at, timezone);
    if (/^(00|04|08|12|16|20):00$/.test(time)) labels.push(place(element("span", {}, time), at));
  }
  $("hours").replaceChildren(...labels);
}

function showState(status) {
  const { now, until, running, timezone } = status;
  $("state").textContent = status.flushing ? "flushing" : status.state;
  $("state").className = `badge ${status.state}`;
  $("pause").hidden = status.paused && !status.flushing;
  $("resume").hidden = !status.paused;
  const wait = until ? ` Next at ${clock(until, timezone)} (${timezone}), in ${duration(until - now)}.` : "";
  $("reason").textContent = status.explanation + wait;
  const where = running && [running.bank, running.document].filter(Boolean).join(" / ");
  say("running", running ? `${running.kind.replace("_", "-")} of ${where}, for ${duration(now - running.since)}` : "");
  const failing = (status.probes ?? []).filter((probe) => probe.error);
  const problems = failing.map((probe) => `The probe for ${probe.metric} fails: ${probe.error}.`);
  if (status.hindsight_reachable === false) problems.unshift("Hindsight does not answer. Retains are still being queued.");
  say("problem", problems.join(" "));
}

function showFigures({ now, counts, savings, oldest_write_at, estimated_seconds, fits_next_window }) {
  $("waiting").textContent = count(counts.documents, "document");
  const oldest = oldest_write_at ? `, the oldest ${duration(now - oldest_write_at)} ago` : "";
  $("waiting-note").textContent = `${count(counts.writes, "write")}, ${size(counts.bytes)}${oldest}`;
  $("estimate").textContent = estimated_seconds === null ? "not yet known" : duration(estimated_seconds);
  $("estimate-note").textContent =
    { true: "Fits the next window.", false: "Does not fit the next window." }[fits_next_window] ?? "";
  $("saved").textContent = count(Math.max(savings.writes - savings.operations, 0), "operation");
  $("saved-note").textContent = `${count(savings.writes, "write")} went as ${savings.operations.toLocaleString("en")}; `
    + `${size(savings.bytes_accepted)} in, ${size(savings.bytes_submitted)} out`;
}

function showBanks(banks = []) {
  $("backlog").hidden = !banks.length;
  const cells = (bank) => [bank.bank, bank.documents.toLocaleString("en"), bank.writes.toLocaleString("en"), size(bank.bytes)];
  $("banks").replaceChildren(...banks.map((bank) => element("tr", {}, ...cells(bank).map((text) => element("td", {}, text)))));
}

let shownAside;
function showAside(writes, total) {
  $("aside").hidden = !total;
  $("aside-title").textContent = `Set aside: ${count(total, "write")}`;
  const fresh = JSON.stringify(writes);
  if (fresh === shownAside) return; // Redrawing would take the focus off a button.
  shownAside = fresh;
  $("aside-list").replaceChildren(...writes.map((write) => element("li", {},
    element("div", {},
      element("b", {}, `${write.bank} / ${write.document}`),
      element("p", { className: "muted" }, write.error)),
    element("button", { onclick: () => act("retry", { write: write.write }) }, "Retry"))));
}

async function refresh() {
  try {
    const status = await call("status");
    const signedIn = "banks" in status;
    const aside = signedIn && status.counts.set_aside ? (await call("writes?set_aside=true&limit=20")).items : [];
    $("sign-in").hidden = signedIn;
    $("report").hidden = false;
    showState(status);
    showStrip(status);
    showFigures(status);
    showBanks(status.banks);
    showAside(aside, status.counts.set_aside);
  } catch (error) {
    $("state").textContent = "unknown";
    say("problem", error instanceof TypeError ? "The gate does not answer." : error.message);
  }
}

function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname);
}

for (const verb of ["flush", "pause", "resume"]) $(verb).onclick = () => act(verb);
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  refresh();
};
onhashchange = takeTokenFromAddress;
takeTokenFromAddress();
refresh();
setInterval(() => document.hidden || refresh(), 2000);

// Calls to the admin API.

export class Silence extends Error {
  constructor() {
    super("The gate does not answer.");
  }
}
export class Unauthorized extends Error {}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  clear: () => sessionStorage.removeItem("token"),

  // A new tab asks the open ones for the token, so that it is never stored on disk.
  shareBetweenTabs(onReceived) {
    const tabs = new BroadcastChannel("token");
    tabs.onmessage = ({ data }) => {
      if (data === null && token.get()) tabs.postMessage(token.get());
      else if (data && !token.get()) {
        token.set(data);
        onReceived();
      }
    };
    if (!token.get()) tabs.postMessage(null);
  },
};

export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));
export const get = (path, values = {}) => call(`${path}?${query(values)}`, {}, 10);
export const post = (path, values = {}, seconds = 8) => call(path, { method: "POST", body: JSON.stringify(values) }, seconds);

async function call(path, options, seconds) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  let response, answer;
  try {
    response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(seconds * 1000) });
    answer = await response.json(); // A proxy with no gate behind it answers with a page of its own.
  } catch {
    throw new Silence();
  }
  if (response.status === 401) throw new Unauthorized("It needs the token.");
  if (response.status === 500) throw new Silence(); // The gate has failed, perhaps halfway.
  if (!response.ok) throw answer.detail ? new Error(answer.detail) : new Silence();
  return answer;
}

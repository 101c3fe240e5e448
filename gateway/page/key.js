// The admin key as people paste it, and what to tell them when it will not do.

const MAX_KEY_CHARS = 4096; // the most that a gateway takes
const WHICH_KEY = "Enter the value of KVGATE_ADMIN_KEY from the gateway's environment.";
const WITHOUT_A_KEY = "If that is not set, the page opens only on a gateway that listens on loopback, and through no proxy.";

// Chats and wikis put characters of no width around what is copied from them.
const trimmedKey = (text) => text.replace(/^[\s\u200b-\u200f\u2060]+|[\s\u200b-\u200f\u2060]+$/g, "");

// Why it can be no gateway's key, or null. A browser or a proxy would fail on such a header before any gateway saw it.
function flawOf(key) {
  if (!key) return "It is only white space.";
  if (key.length > MAX_KEY_CHARS) return `It has ${count(key.length)} characters, and a key has at most ${count(MAX_KEY_CHARS)}.`;
  const place = key.search(/[^ -~]/);
  if (place < 0) return null;
  const code = key.codePointAt(place).toString(16).toUpperCase().padStart(4, "0");
  return `Character ${place + 1} is U+${code}, and a key has only printable ASCII, so no curly quote, accent or tab.`;
}

// A real key could look like any of these, so they are only hints for one that was refused.
function hintFor(key) {
  if (/^(authorization:\s*)?bearer\s/i.test(key)) return 'Paste the key alone, without "Bearer".';
  if (/^(export\s+)?KVGATE_\w+=/.test(key)) return "Paste the key alone, without the variable's name.";
  if (/^["'`]|["'`]$/.test(key)) return "Paste the key alone, without quotes.";
  if (key.includes(" ")) return "It has a space or a line break inside it.";
  return "It is not this gateway's admin key.";
}

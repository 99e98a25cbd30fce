// Persistence. The URL fragment holds the whole state, and localStorage holds recent drafts.

const MAX_FRAGMENT_LENGTH = 700_000;
const MAX_DRAFTS = 30;
const DRAFT_PREFIX = "truedag-draft-";
// Browsers reject history updates above about 10 per second.
const MAX_WRITES_PER_WINDOW = 16;
const WRITE_WINDOW_MS = 2000;

let writeTimes = [];
let writeTimer;

// `#example`, or `#example/changes`, where `changes` is base64url JSON and `example` may be empty.
export function encodeFragment(example, changes) {
  const json = JSON.stringify(changes, (key, value) => {
    const plain = value instanceof Map || value instanceof Set ? [...value] : value;
    return plain ?? undefined;
  });
  if (json === "{}") return `#${encodeURIComponent(example)}`;
  const bytes = Array.from(new TextEncoder().encode(json), (byte) => String.fromCharCode(byte));
  const base64 = btoa(bytes.join("")).replaceAll("+", "-").replaceAll("/", "_");
  return `#${encodeURIComponent(example)}/${base64.replaceAll("=", "")}`;
}

// The fragment is untrusted: every field is checked, and a malformed one throws.
export function decodeFragment(fragment) {
  if (fragment.length > MAX_FRAGMENT_LENGTH) {
    throw new RangeError(`it is over the limit of ${MAX_FRAGMENT_LENGTH} characters`);
  }
  try {
    const [example, base64 = "e30"] = fragment.slice(1).split("/");
    const binary = atob(base64.replaceAll("-", "+").replaceAll("_", "/"));
    const bytes = Uint8Array.from(binary, (character) => character.charCodeAt(0));
    const { name, text, settings, selectedKey, practice, isEditing } = JSON.parse(
      new TextDecoder().decode(bytes),
    );
    return {
      example: decodeURIComponent(example),
      name: readString(name),
      text: readString(text),
      settings: settings ? readSettings(settings) : null,
      selectedKey: readString(selectedKey),
      practice: practice ? readPractice(practice) : null,
      isEditing: isEditing === true,
    };
  } catch (cause) {
    throw new SyntaxError("it is incomplete or damaged", { cause });
  }
}

const readString = (value) => (typeof value === "string" ? value : null);

function readSettings({ n, params, adjust, exposure, outcome, effect }) {
  return {
    n: Number.isSafeInteger(n) ? n : null,
    params: new Map(params.filter(([, value]) => [value].flat().every(Number.isFinite))),
    adjust: new Set(adjust.filter(readString)),
    exposure: readString(exposure),
    outcome: readString(outcome),
    effect: readString(effect),
  };
}

function readPractice({ size, seed, isRevealed }) {
  if (![size, seed].every(Number.isSafeInteger) || seed < 0) throw new TypeError("not an integer");
  return { size, seed, isRevealed: isRevealed === true };
}

// Replaces the current history entry. With a `draftTitle`, also stores the state as a draft.
export function writeFragment(fragment, draftTitle) {
  cancelPendingWrite();
  writeTimes = writeTimes.filter((time) => performance.now() - time < WRITE_WINDOW_MS);
  if (writeTimes.length >= MAX_WRITES_PER_WINDOW) {
    const delay = writeTimes[0] + WRITE_WINDOW_MS - performance.now();
    writeTimer = setTimeout(writeFragment, delay, fragment, draftTitle);
    return;
  }
  if (fragment.length > MAX_FRAGMENT_LENGTH || fragment === location.hash) return;
  writeTimes.push(performance.now());
  // The id is not in the URL, so editing a shared address never overwrites another draft.
  const draftId = history.state?.draftId ?? `${Date.now()}-${Math.random()}`;
  history.replaceState({ draftId }, "", fragment);
  if (draftTitle) storeDraft({ draftId, title: draftTitle, fragment, time: Date.now() });
}

export const cancelPendingWrite = () => clearTimeout(writeTimer);

function storeDraft(draft) {
  try {
    localStorage.setItem(DRAFT_PREFIX + draft.draftId, JSON.stringify(draft));
    listDrafts().slice(MAX_DRAFTS).forEach(deleteDraft);
  } catch {
    // Storage is full or disabled. The URL still holds the state.
  }
}

// The most recent comes first.
export function listDrafts() {
  try {
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(DRAFT_PREFIX))
      .map((key) => JSON.parse(localStorage.getItem(key)))
      .sort((a, b) => b.time - a.time);
  } catch {
    return [];
  }
}

export const deleteDraft = ({ draftId }) => localStorage.removeItem(DRAFT_PREFIX + draftId);

// Decides when to request an analysis, and with how many replicates.

import { postRequest } from "./backend.js";

const PREVIEW_BUDGET_MS = 50; // computation time for a preview

const REFINEMENT_DELAY_MS = 150; // idle time before the full study starts
const ABORT_TIMEOUT_MS = 1500; // how long a request may delay a newer one

let prefetchController;

// Has the server cache a spec's first responses. Only the latest call's requests continue.
export async function prefetchPreview(text) {
  prefetchController?.abort();
  if (!text) return;
  const { signal } = (prefetchController = new AbortController());
  const { runs, n, adjusted, previewReplicates } = await postRequest("outline", { text }, signal);
  const request = { text, n, adjust: adjusted, replicates: previewReplicates };
  if (runs) await postRequest("analysis", request, signal);
}

// Runs `update(signal)` after each change, one run at a time, so that responses arrive in order.
// While a slider moves, the current run may finish, and the next uses the latest state.
export class UpdateScheduler {
  #update;
  #run = null;
  #changed = false;
  #msPerRow = null; // per row and replicate of a preview, including fixed costs

  constructor(update) {
    this.#update = update;
  }

  get changed() {
    return this.#changed;
  }

  requestUpdate({ specChanged = false } = {}) {
    this.#changed = true;
    if (specChanged) this.#msPerRow = null;
    const run = this.#run;
    if (!run) this.#processUpdates();
    else if (specChanged || run.refining) run.abort();
    else setTimeout(() => run.abort(), run.startTime + ABORT_TIMEOUT_MS - performance.now());
  }

  async #processUpdates() {
    try {
      while (this.#changed) {
        this.#changed = false;
        this.#run = Object.assign(new AbortController(), { startTime: performance.now() });
        await this.#update(this.#run.signal);
      }
    } finally {
      this.#run = null;
    }
  }

  // Yields a preview with the replicates that fit PREVIEW_BUDGET_MS, then the full study if it
  // has more.
  async *streamAnalyses(request, minReplicates) {
    const run = this.#run;
    const affordable = this.#msPerRow ? PREVIEW_BUDGET_MS / (this.#msPerRow * request.n) : 0;
    const replicates = Math.max(minReplicates, Math.min(100 * Math.floor(affordable / 100), 1e6));
    const preview = await postRequest("analysis", { ...request, replicates }, run.signal);
    if (run.signal.aborted) return;
    // The round trip would understate the cost of a response that the server had cached.
    if (!preview.errors) this.#msPerRow = preview.elapsedMs / (preview.replicates * preview.n);
    yield preview;
    if (preview.errors || preview.replicates === preview.planned || this.#changed) return;

    run.refining = true;
    await new Promise((resolve) => {
      setTimeout(resolve, REFINEMENT_DELAY_MS);
      run.signal.addEventListener("abort", resolve);
    });
    const full = await postRequest("analysis", request, run.signal);
    if (run.signal.aborted) return;
    yield full.errors ? { ...preview, refinementError: full.errors[0].message } : full;
  }
}

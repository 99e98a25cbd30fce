// The source of results: the server, or the precomputed results inside an exported file.

const bundleElement = document.getElementById("bundle");
const bundle = bundleElement && (await decompressJson(bundleElement.textContent));

export const isExported = Boolean(bundle);

const createErrorResponse = (message) => ({ errors: [{ message, line: null }] });

export async function fetchInitialSpecs() {
  return bundle?.start ?? (await fetch("api/start")).json();
}

// Never rejects: a failed request resolves to an object with `errors`.
export async function postRequest(endpoint, request, signal) {
  if (bundle) return readBundle(endpoint, request);
  try {
    const response = await fetch(`api/${endpoint}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(request),
      signal,
    });
    return response.ok ? await response.json() : createErrorResponse(await response.text());
  } catch {
    return createErrorResponse("The server does not respond. Is truedag explore still running?");
  }
}

async function decompressJson(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

async function readBundle(endpoint, request) {
  if (endpoint === "practice") {
    const exercises = bundle.lessons.filter((lesson) => lesson.size === request.size);
    return { text: exercises[request.seed % exercises.length].text };
  }
  const lesson = bundle.lessons.find(({ text }) => text === request.text);
  if (!lesson) return createErrorResponse("This file has no results for that spec. Press Lesson.");
  return endpoint === "outline" ? lesson.outline : readAnalysis(lesson, request);
}

// A grid point is keyed by each slider's position, and has the user's row for every subset.
async function readAnalysis({ outline, points }, { n, params, adjust }) {
  const positions = outline.sliders.map(({ name, index, value, values }) => {
    const param = Object.hasOwn(params, name) ? params[name] : undefined;
    return values.indexOf((index === null ? param : param?.[index]) ?? value);
  });
  const point = points[[outline.sizes.indexOf(n), ...positions].join()];
  if (!point) return createErrorResponse("This file has no results for these settings.");
  const { analysis, subsets } = await decompressJson(point);
  if (!subsets?.length) return analysis;
  const terms = [...analysis.nodes, ...analysis.extras].filter((term) => adjust.includes(term));
  const { candidate, rows } = subsets.find(
    ({ candidate: { adjusted } }) =>
      adjusted.length === terms.length && terms.every((term) => adjusted.includes(term)),
  );
  analysis.candidates.unshift(candidate);
  for (const panel of analysis.panels) {
    panel.rows.unshift(...rows.filter(({ term }) => term === panel.term));
  }
  return analysis;
}

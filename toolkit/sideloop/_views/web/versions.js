// A chat's versions. The turn at which they part holds the others, each as a list of turns from there on.

/** Every version of the chat from a turn on, in order, and which of them is shown. */
export function versionsFrom(turns, index) {
  const { versions: { before, after } = { before: [], after: [] }, ...first } = turns[index];
  return [[...before, [first, ...turns.slice(index + 1)], ...after], before.length];
}

/** The chat's turns when it shows the version at `place`. */
export function withVersion(turns, index, versions, place) {
  const [first, ...rest] = versions[place];
  return [...turns.slice(0, index), { ...first, versions: { before: versions.slice(0, place), after: versions.slice(place + 1) } }, ...rest];
}

/** Those that are shown, and then those of all other versions. */
export function everyTurn(turns) {
  const others = turns.flatMap(({ versions }) => (versions ? [...versions.before, ...versions.after] : []));
  return [...turns, ...others.flatMap(everyTurn)];
}

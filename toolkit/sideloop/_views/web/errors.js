/** A request got no answer. It was not refused, so it is worth making again. */
export class ConnectionError extends Error {}

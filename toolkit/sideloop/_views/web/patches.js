// The other half of patches.py.

/** Changes `value` in place, and returns it or what replaces it. */
export function patched(value, patches) {
  const root = { value };
  for (const [action, path, argument] of patches) {
    const keys = ["value", ...path];
    const key = keys.pop();
    const parent = keys.reduce((node, step) => node[step], root);
    if (action === "set") parent[key] = argument;
    else parent[key] = action === "add" ? parent[key].concat(argument) : parent[key].slice(0, argument);
  }
  return root.value;
}

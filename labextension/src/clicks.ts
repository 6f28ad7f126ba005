/**
 * The first click of a double click can open or close a box, and so move another button under the pointer.
 * The second must neither press nor focus that one.
 */
export function ignoreRepeatedClicks(node: HTMLElement): void {
  const ignore = (event: MouseEvent) => {
    const button = event.target instanceof Element ? event.target.closest('button') : null;
    // A card's title stays where it is, and may be toggled quickly.
    if (event.detail > 1 && button && !button.hasAttribute('aria-expanded')) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  node.addEventListener('mousedown', ignore, true);
  node.addEventListener('click', ignore, true);
}

//! How much room a block gets that `realloc` has had to move.

use super::units::{GIB, PAGE, Pages};

/// Room is untouched addresses, so it can be generous up to this much for one block, and four times
/// as much for all.
const AMPLE: usize = GIB;

/// A block that grows by half or more is copied no more than three times over, wherever it goes.
pub fn is_small_step(old: usize, new: usize) -> bool {
    new > old && new - old < old / 2
}

/// The pages to keep free behind a block of so many `pages`, when others have `promised` bytes.
pub fn room(pages: Pages, promised: usize, addresses_are_scarce: bool) -> Pages {
    let is_tight = addresses_are_scarce || promised > 4 * AMPLE;
    Pages(if is_tight { pages.0 } else { (31 * pages.0).min(AMPLE / PAGE).max(pages.0) })
}

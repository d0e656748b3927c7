"""What the model knows of the boxes' places. None of it depends on the scan's resolution or margins."""

from collections.abc import Sequence

import numpy as np

PICK_RELATIONS = 6
LAYOUT_RELATIONS = 8
LAYOUT_FEATURES = 8
SIDES = 4
GAP_FEATURES = 9
LINK_RELATIONS = GAP_FEATURES + SIDES + 1
_MARGIN = 0.02


def frame_of(extents: np.ndarray) -> np.ndarray:
    """Left, top, right and bottom of the part of the page that has text. It stands in for the page."""
    low, high = extents[:, :2].min(0), extents[:, 2:].max(0)
    margin = _MARGIN * np.where(high > low, high - low, 1)
    return np.concatenate([low - margin, high + margin])


def in_frame(extents: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """[boxes, 4] as shares of the frame."""
    return (extents - np.tile(frame[:2], 2)) / np.tile(frame[2:] - frame[:2], 2)


def raw_relations(extents: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[i, j, 6]: |dx|, |dy|, w_i / h_i, h_j / h_i, w_j / h_i and T_j / T_i; -1 where h_i is 0."""
    centres, (width, height) = (extents[:, :2] + extents[:, 2:]) / 2, (extents[:, 2:] - extents[:, :2]).T
    sides = np.stack(np.broadcast_arrays(width[:, None], height[None], width[None]), axis=-1)
    own_height = height[:, None, None]
    ratios = np.divide(sides, own_height, out=np.full_like(sides, -1), where=own_height > 0)
    return np.dstack([abs(centres[:, None] - centres[None]), ratios, lengths[None] / lengths[:, None]])


def pick_relations(
    extents: np.ndarray, lengths: np.ndarray, size: Sequence[float] | np.ndarray
) -> np.ndarray:
    """`raw_relations`, with distances as shares of `size` and each ratio scaled to [0, 1]."""
    raw = raw_relations(extents, lengths)
    ratios = raw[..., 2:] - raw[..., 2:].min((0, 1))
    spread = ratios.max((0, 1))
    return np.dstack([raw[..., :2] / size, ratios / np.where(spread > 0, spread, 1)])


def layout_relations(extents: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """[i, j, 8]: on which side of i box j lies, whether in its row or column, and whether it repeats it."""
    left, top, right, bottom = extents.T
    dx = (left + right - (left + right)[:, None]) / 2 / max(right.max() - left.min(), 1e-6)
    dy = (top + bottom - (top + bottom)[:, None]) / 2 / _line_height(extents)
    others = 1 - np.eye(len(extents))
    level = np.exp(-(dy**2) * 2) * others
    column = np.minimum(right, right[:, None]) > np.maximum(left, left[:, None])
    _, text_ids = np.unique(np.array(texts), return_inverse=True)
    repeats = (text_ids == text_ids[:, None]) * others
    near = np.exp(-abs(dy) / 3) * others
    return np.dstack([dx, np.tanh(dy / 2), level, level * np.sign(dx), near, column, repeats, 1 - others])


def layout_features(extents: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """[boxes, 8]: the place on the page, the lines above and below, the text's size, and its repeats."""
    line = _line_height(extents)
    above, below = extents[:, 1] - extents[:, 1].min(), extents[:, 3].max() - extents[:, 3]
    _, text_ids, counts = np.unique(np.array(texts), return_inverse=True, return_counts=True)
    return np.column_stack(
        [
            2 * in_frame(extents, frame_of(extents)) - 1,
            np.exp(-above / line / 4),
            np.exp(-below / line / 4),
            np.log(((extents[:, 3] - extents[:, 1]) / line).clip(0.25, 4)),
            np.log(counts[text_ids]),
        ]
    )


def gap_features(extents: np.ndarray) -> np.ndarray:
    """[i, j, 9]: where box j lies as seen from box i, finely nearby and coarsely far away.

    In lines of text: the gaps across and down, and the offsets of the centres and of the left and right
    edges. Then whether the two share a row and a column, and the ratio of their heights.
    """
    left, top, right, bottom = extents.T / _line_height(extents)
    across, down = _overlaps(left, right), _overlaps(top, bottom)
    offsets = [edge - edge[:, None] for edge in ((left + right) / 2, (top + bottom) / 2, left, right)]
    height = (bottom - top).clip(0.25, 4)
    distances = np.arcsinh(np.dstack([-across, -2 * down, offsets[0], 2 * offsets[1], *offsets[2:]])) / 2
    row = (down / np.minimum(height, height[:, None])).clip(0, 1)
    return np.dstack([distances, row, across > 0, 2 * np.log(height / height[:, None])])


def neighbours(extents: np.ndarray) -> np.ndarray:
    """[boxes, 4]: the nearest box to the left, to the right, above and below, from 1; 0 if there is none."""
    left, top, right, bottom = extents.T
    row = _overlaps(top, bottom) > 0.4 * np.minimum(bottom - top, (bottom - top)[:, None])
    column = (_overlaps(left, right) > 0) & ~row
    dx, dy = (centre - centre[:, None] for centre in (left + right, top + bottom))
    distances = np.stack([-dx, dx, -dy, dy], axis=1)
    distances[(distances <= 0) | ~np.stack([row, row, column, column], axis=1)] = np.inf
    return np.where(np.isfinite(distances.min(2)), distances.argmin(2) + 1, 0)


def link_relations(gaps: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """[i, j, 14]: `gap_features`, which of i's `neighbours` j is, and whether it is next in reading order."""
    sides = nearest[:, None] == 1 + np.arange(len(nearest))[:, None]
    return np.dstack([gaps, sides, np.eye(len(nearest), k=1)])


def _overlaps(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[i, j]: the length that two intervals share, or minus the gap between them."""
    return np.minimum(high, high[:, None]) - np.maximum(low, low[:, None])


def _line_height(extents: np.ndarray) -> float:
    return float(np.median(extents[:, 3] - extents[:, 1])) or 1.0

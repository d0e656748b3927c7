"""The camera, and the view of the road that the network gets.

Trajectories are in metres from the camera, along forward, right and down. Road coordinates are forward,
left and up, from the ground under the camera.
"""

import functools
from dataclasses import dataclass

import numpy as np
from PIL import Image

COMMA_SIZE = 1164, 874
COMMA_FOCAL_LENGTH = 910.0
FLIP_SIDEWAYS = np.array([1.0, -1.0, -1.0])
"""Turns forward, right, down into forward, left, up, and back."""

_VIEW_SIZE = 512, 256
_VIEW_INTRINSICS = np.array([[910.0, 0, 256], [0, 910, 47.6], [0, 0, 1]])
VIEW_AXIS = float(_VIEW_INTRINSICS[0, 2] + 0.5) / _VIEW_SIZE[0]
"""Where straight ahead lies in the virtual camera's view, as a share of its width."""
_OPTICAL_FROM_FORWARD = np.array([[0.0, 1, 0], [0, 0, 1], [1, 0, 0]])
_GROUND = [0, 1, 3]  # The columns of a projection that act on points with no height.
_TO_PIXEL_EDGES = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


def homography(intrinsics: np.ndarray, extrinsic: np.ndarray, view_height: float) -> np.ndarray:
    """From a pixel of the level 512 x 256 virtual camera to the real pixel that shows the same ground.

    Args:
        extrinsic: [3 or 4, 4], from road coordinates to the real camera's right, down and forward.
    """
    virtual = _VIEW_INTRINSICS @ Camera(height=view_height).extrinsic()
    return (intrinsics @ extrinsic[:3])[:, _GROUND] @ np.linalg.inv(virtual[:, _GROUND])


@dataclass(frozen=True)
class Camera:
    """`config.data.camera`. What is unset is comma2k19's, scaled to the picture."""

    focal_length: float | None = None
    center_x: float | None = None
    center_y: float | None = None
    height: float = 1.22
    pitch: float = 0.0
    yaw: float = 0.0
    view_height: float = 1.22

    def intrinsics(self, size: tuple[int, int]) -> np.ndarray:
        focal = self.focal_length or COMMA_FOCAL_LENGTH * size[0] / COMMA_SIZE[0]
        x = size[0] / 2 if self.center_x is None else self.center_x
        y = size[1] / 2 if self.center_y is None else self.center_y
        return np.array([[focal, 0, x], [0, focal, y], [0, 0, 1]])

    def levelling(self) -> np.ndarray:
        """The rotation from the camera's own forward, right and down to those of the road."""
        pitch, yaw = np.radians([self.pitch, self.yaw])
        up = np.array([[np.cos(pitch), 0, np.sin(pitch)], [0, 1, 0], [-np.sin(pitch), 0, np.cos(pitch)]])
        right = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
        return right @ up

    def extrinsic(self) -> np.ndarray:
        rotation = _OPTICAL_FROM_FORWARD @ self.levelling().T * FLIP_SIDEWAYS
        return np.column_stack([rotation, -rotation[:, 2] * self.height])

    def projection(self, size: tuple[int, int]) -> np.ndarray:
        """[3, 4], from road coordinates to the pixels of a picture of this size."""
        return self.intrinsics(size) @ self.extrinsic()


@dataclass(frozen=True)
class View:
    """Turns a frame into the network's input."""

    size: tuple[int, int]
    camera: Camera | None
    """None takes the whole frame."""

    def __call__(self, image: Image.Image) -> np.ndarray:
        """uint8 [height, width, 3]. What lies outside the frame is black."""
        box = None
        if self.camera:
            left, top, right, bottom = self.corners(image.size)[[0, 2]].flatten().tolist()
            is_level = not (self.camera.pitch or self.camera.yaw)
            if not (is_level and 0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
                warp = _warp(self.camera, image.size).flatten()[:8].tolist()
                image = image.transform(_VIEW_SIZE, Image.Transform.PERSPECTIVE, warp)
            elif (round(right - left), round(bottom - top)) == _VIEW_SIZE:
                image = image.crop((left, top, right, bottom))  # The nearest pixels, as in the reference.
            else:
                box = left, top, right, bottom
        return np.asarray(image.resize(self.size, Image.Resampling.BILINEAR, box))

    def corners(self, size: tuple[int, int]) -> np.ndarray:
        """[4, 2]: where the view lies in a frame of this size, clockwise from the top left."""
        unit = np.array([[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]], float)
        points = unit * (*_VIEW_SIZE, 1) @ _warp(self.camera, size).T if self.camera else unit * (*size, 1)
        return points[:, :2] / points[:, 2:]


@functools.lru_cache(maxsize=16)
def _warp(camera: Camera, size: tuple[int, int]) -> np.ndarray:
    """The homography as Pillow wants it: a pixel's centre is at a half, and the last entry is 1."""
    matrix = homography(camera.intrinsics(size), camera.extrinsic(), camera.view_height)
    matrix = _TO_PIXEL_EDGES @ matrix @ np.linalg.inv(_TO_PIXEL_EDGES)
    return matrix / matrix[2, 2]

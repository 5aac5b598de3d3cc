"""Images: CNTK's map files, with zip members or base64, and folders with a subfolder per class."""

from stoker.formats.images.source import is_images, read_images, ten_views

__all__ = ["is_images", "read_images", "ten_views"]

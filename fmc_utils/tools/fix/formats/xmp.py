"""Keep an XMP packet consistent with a new orientation, or with edited pixels."""

import re
from collections.abc import Collection, Iterator
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from fmc_utils.tools.fix.edit import UnsupportedEditError
from fmc_utils.tools.fix.orientation import PixelTransform

ORIENTATION = re.compile(rb"""(tiff:Orientation\s*(?:=\s*["']|>\s*))\d""")
# A packet that matches none of these needs no parsing when pixels move.
GEOMETRY = re.compile(rb"Region|Dimension|ImageWidth|Resolution")

TIFF = "http://ns.adobe.com/tiff/1.0/"
EXIF = "http://ns.adobe.com/exif/1.0/"
AREA = "http://ns.adobe.com/xmp/sType/Area#"
DIMENSIONS = "http://ns.adobe.com/xap/1.0/sType/Dimensions#"
MWG_REGIONS = "http://www.metadataworkinggroup.com/schemas/regions/"
MICROSOFT_REGION = "http://ns.microsoft.com/photo/1.2/t/Region#"
IPTC = "http://iptc.org/std/Iptc4xmpExt/2008-02-29/"
CONTAINER_ITEM = "http://ns.google.com/photos/1.0/container/item/"
SIZE_PROPERTIES = (
    (TIFF, "ImageWidth", "ImageLength"),
    (EXIF, "PixelXDimension", "PixelYDimension"),
)
RESOLUTION_PROPERTIES = (
    (TIFF, "XResolution", "YResolution"),
    (EXIF, "FocalPlaneXResolution", "FocalPlaneYResolution"),
)


class _Fields:
    """An element's simple properties in one namespace, written as attributes or as children."""

    def __init__(self, element: minidom.Element, namespace: str) -> None:
        self._nodes: dict[str, minidom.Attr | minidom.Text] = {}
        for attribute in element.attributes.values():
            if attribute.namespaceURI == namespace:
                self._nodes[str(attribute.localName)] = attribute
        for child in element.childNodes:
            if child.namespaceURI == namespace and isinstance(child.firstChild, minidom.Text):
                self._nodes[str(child.localName)] = child.firstChild

    def has(self, *names: str) -> bool:
        return all(name in self._nodes for name in names)

    def get_text(self, name: str) -> str:
        return str(self._nodes[name].nodeValue).strip() if self.has(name) else ""

    def get_number(self, name: str) -> float:
        return float(self.get_text(name) or 0)

    def set_text(self, name: str, text: str) -> None:
        if self.has(name):
            self._nodes[name].nodeValue = text

    def set_number(self, name: str, number: float) -> None:
        self.set_text(name, _format_number(number))

    def swap(self, first: str, second: str) -> None:
        if self.has(first, second):
            first_text = self.get_text(first)
            self.set_text(first, self.get_text(second))
            self.set_text(second, first_text)


def set_orientation(packet: bytes, orientation: int) -> bytes:
    """Set `tiff:Orientation` if the packet has it. The length is kept.

    Regions refer to the stored pixels, so they stay valid.

    Returns:
        The edited packet.
    """
    return ORIENTATION.sub(rb"\g<1>%d" % orientation, packet)


def apply_transform(packet: bytes, transform: PixelTransform) -> bytes:
    """Reset the orientation, and move the sizes and the MWG, Microsoft and IPTC regions.

    Returns:
        The edited packet.

    Raises:
        UnsupportedEditError: If the packet has regions, and is malformed.
    """
    packet = set_orientation(packet, 1)
    if not GEOMETRY.search(packet):
        return packet
    try:
        document = _parse(packet)
        for element in _iterate_elements(document):
            _transform_sizes(element, transform)
            _transform_mwg_area(_Fields(element, AREA), transform)
            _transform_microsoft_region(_Fields(element, MICROSOFT_REGION), transform)
        for boundary in document.getElementsByTagNameNS(IPTC, "RegionBoundary"):
            _transform_iptc_boundary(boundary, transform)
    except ValueError as error:
        if b"Region" in packet:
            raise UnsupportedEditError(f"Its XMP regions can't be rotated: {error}") from error
        return packet
    return _serialize(document)


def remove_namespaces(packet: bytes, namespaces: Collection[str]) -> bytes:
    """Remove all properties in `namespaces`, which describe data that is being dropped."""
    if not any(namespace.encode() in packet for namespace in namespaces):
        return packet
    document = _parse(packet)
    for element in _iterate_elements(document):
        for attribute in list(element.attributes.values()):
            is_declaration = attribute.prefix == "xmlns" and attribute.value in namespaces
            if is_declaration or attribute.namespaceURI in namespaces:
                element.removeAttributeNode(attribute)
        if element.namespaceURI in namespaces and element.parentNode:
            element.parentNode.removeChild(element)  # type: ignore[arg-type]
    return _serialize(document)


def update_item_lengths(packet: bytes, lengths: Collection[tuple[int, int]]) -> bytes:
    """Update a Google container directory, given each embedded image's old and new length."""
    if CONTAINER_ITEM.encode() not in packet:
        return packet
    document = _parse(packet)
    pending = list(lengths)
    for element in _iterate_elements(document):
        item = _Fields(element, CONTAINER_ITEM)
        if pending and item.get_number("Length") == pending[0][0]:
            item.set_number("Length", pending.pop(0)[1])
    return _serialize(document)


def _parse(packet: bytes) -> minidom.Document:
    try:
        return minidom.parseString(packet.strip(b"\0 \t\r\n"))
    except ExpatError as error:
        raise UnsupportedEditError(f"The XMP packet is not valid XML ({error}).") from error


def _serialize(document: minidom.Document) -> bytes:
    return "".join(node.toxml() for node in document.childNodes).encode()


def _iterate_elements(root: minidom.Document | minidom.Element) -> Iterator[minidom.Element]:
    return iter(root.getElementsByTagName("*"))


def _format_number(number: float) -> str:
    return f"{number:z.6f}".rstrip("0").rstrip(".")


def _transform_sizes(element: minidom.Element, transform: PixelTransform) -> None:
    for namespace, width_name, height_name in SIZE_PROPERTIES:
        fields = _Fields(element, namespace)
        fields.set_number(width_name, transform.output_size[0])
        fields.set_number(height_name, transform.output_size[1])
    if not transform.swaps_axes:
        return
    for namespace, x_name, y_name in RESOLUTION_PROPERTIES:
        _Fields(element, namespace).swap(x_name, y_name)
    if (element.namespaceURI, element.localName) == (MWG_REGIONS, "AppliedToDimensions"):
        for holder in (element, *_iterate_elements(element)):
            _Fields(holder, DIMENSIONS).swap("w", "h")


def _transform_box(
    box: list[float], transform: PixelTransform, *, in_pixels: bool = False
) -> list[float]:
    """Map [left, top, width, height] by its center. The size stays that of the subject."""
    left, top, width, height = box
    map_point = transform.map_pixel_point if in_pixels else transform.map_point
    x, y = map_point(left + width / 2, top + height / 2)
    if transform.swaps_axes:
        width, height = height, width
    return [x - width / 2, y - height / 2, width, height]


def _transform_mwg_area(area: _Fields, transform: PixelTransform) -> None:
    if not area.has("x", "y"):
        return
    in_pixels = area.get_text("unit") == "pixel"
    map_point = transform.map_pixel_point if in_pixels else transform.map_point
    x, y = map_point(area.get_number("x"), area.get_number("y"))  # the center
    area.set_number("x", x)
    area.set_number("y", y)
    if transform.swaps_axes:
        area.swap("w", "h")


def _transform_microsoft_region(region: _Fields, transform: PixelTransform) -> None:
    if region.get_text("Rectangle"):
        box = [float(text) for text in region.get_text("Rectangle").split(",")]
        region.set_text("Rectangle", ", ".join(map(_format_number, _transform_box(box, transform))))


def _transform_iptc_boundary(boundary: minidom.Element, transform: PixelTransform) -> None:
    """Map a rectangle, a circle, or each vertex of a polygon."""
    shapes = [_Fields(element, IPTC) for element in (boundary, *_iterate_elements(boundary))]
    in_pixels = any(shape.get_text("rbUnit") == "pixel" for shape in shapes)
    names = ("rbX", "rbY", "rbW", "rbH")
    for shape in shapes:
        if not shape.has("rbX", "rbY"):
            continue
        box = [shape.get_number(name) for name in names]
        mapped_box = _transform_box(box, transform, in_pixels=in_pixels)
        for name, number in zip(names, mapped_box, strict=True):
            shape.set_number(name, number)
        if not in_pixels:  # a circle's radius is a fraction of the width
            scale = transform.source_size[0] / transform.output_size[0]
            shape.set_number("rbRx", shape.get_number("rbRx") * scale)

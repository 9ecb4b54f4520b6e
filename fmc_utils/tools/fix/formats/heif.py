"""Edit HEIC and AVIF files: rotate through the `irot` property, or encode the pixels again."""

import io
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pillow_heif

from fmc_utils.tools.fix.edit import LOSSY_QUALITY, EncodedFile, PixelEdit, UnsupportedEditError
from fmc_utils.tools.fix.formats import exif, xmp
from fmc_utils.tools.fix.formats.boxes import iterate_boxes, make_box
from fmc_utils.tools.fix.formats.heif_container import (
    Association,
    HeifContainer,
    shift_video_pointer,
)
from fmc_utils.tools.fix.orientation import rotate_orientation

EXIF_ITEM = b"Exif"
XMP_ITEM = b"mimeapplication/rdf+xml"
TONE_MAP_ITEM = b"tmap"  # derived from the primary image and a gain map
IMAGE_ITEMS = {b"hvc1", b"av01", b"avc1", b"vvc1", b"jpeg", b"unci", b"grid", b"iden", b"iovl"}
ALPHA_TYPES = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
CONTAINER_BOXES = {b"ftyp", b"meta", b"mdat", b"free", b"skip"}
GAIN_MAP_NAMESPACES = (
    "http://ns.adobe.com/hdr-gain-map/1.0/",
    "http://ns.apple.com/HDRGainMap/1.0/",
)
KEPT_HEIC_INFO = (
    "icc_profile",
    "icc_profile_type",
    "nclx_profile",
    "metadata",
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)
HDR_PROPERTIES = (b"clli", b"mdcv", b"amve", b"ndwt")


def set_orientation(content: bytes, orientation: int) -> bytes:
    """Rotate the primary image, with its gain map, depth map, alpha plane and thumbnails.

    Args:
        content: A HEIC or AVIF file.
        orientation: The EXIF equivalent of the result, which must be a rotation of the current one.

    Returns:
        The edited file, in which no image data has changed.
    """
    container = _open_single_image(content)
    current_orientation = get_orientation(container)
    reachable = [rotate_orientation(current_orientation, 90 * count) for count in range(4)]
    rotation_count = reachable.index(orientation)
    item_ids = [container.primary_id, *_find_attached_images(container)]
    rotations = {}
    for item_id in item_ids:
        kinds = [container.get_property(a)[0] for a in container.associations.get(item_id, [])]
        position = _find_rotation_position(kinds)
        # A flip that follows the rotation reverses its direction.
        change = -rotation_count if b"imir" in kinds[position:] else rotation_count
        current = _get_payload(container, item_id, b"irot") or b"\0"
        rotations[item_id] = make_box(b"irot", bytes([(current[0] + change) % 4]))
        if b"irot" not in kinds:
            associations = container.associations.setdefault(item_id, [])
            index = container.add_property(make_box(b"irot", b"\0"))
            associations.insert(position, Association(index, is_essential=True))
    _replace_properties(container, rotations)
    # In HEIC a tone map's size is that of its rotated inputs; libavif expects the stored size.
    if rotation_count % 2 and not _is_avif(container):
        _swap_tone_map_sizes(container)
    container.write_properties()

    for item_id, item_type in _find_metadata(container).items():
        data = container.read_item(item_id)
        if item_type == XMP_ITEM:
            container.overwrite_item(item_id, xmp.set_orientation(data, orientation))
        elif item_type == EXIF_ITEM:  # informative only: viewers go by `irot`
            header, block = _split_exif_item(data)
            with suppress(struct.error):
                updated = header + exif.set_orientation(block, orientation)
                container.overwrite_item(item_id, updated)
    return bytes(container.content)


def get_orientation(container: HeifContainer) -> int:
    """Return the EXIF orientation that equals the primary item's rotation and flip."""
    orientation = 1
    for association in container.associations[container.primary_id]:
        kind, payload = container.get_property(association)
        if kind == b"irot":
            orientation = rotate_orientation(orientation, 90 * payload[0])
        elif kind == b"imir":
            orientation = (2, 1, 4, 3, 6, 5, 8, 7)[orientation - 1]  # a left-right flip
            if payload[0] % 2 == 0:  # top-bottom
                orientation = rotate_orientation(orientation, 180)
    return orientation


def get_stored_size(container: HeifContainer) -> tuple[int, int]:
    """Return the primary item's width and height before its rotation."""
    payload = _get_payload(container, container.primary_id, b"ispe") or bytes(12)
    return struct.unpack_from(">4x2I", payload)


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Encode the primary image again, with its bit depth, color space, metadata and video."""
    container = _open_single_image(content)
    dropped = _describe_attached_images(container)
    metadata = {}
    for item_id, item_type in _find_metadata(container).items():
        data = container.read_item(item_id)
        if item_type == XMP_ITEM:
            packet = xmp.remove_namespaces(data, GAIN_MAP_NAMESPACES)
            metadata[item_type] = xmp.apply_transform(packet, edit.transform)
        elif item_type == EXIF_ITEM:
            block = exif.apply_edit(_split_exif_item(data)[1], edit)
            metadata[item_type] = block.content
            dropped += block.dropped
        elif _is_avif(container):
            metadata[item_type] = data
    if _is_avif(container):
        encoded = _encode_avif(container, edit, metadata)
    else:
        encoded = _encode_heic(content, edit, metadata)
    return EncodedFile(_append_trailer(encoded, content), dropped)


def _open_single_image(content: bytes) -> HeifContainer:
    if any(box.kind == b"moov" for box in iterate_boxes(content)):
        raise UnsupportedEditError("It is an image sequence.")
    container = HeifContainer(content)
    related_ids = {container.primary_id}
    for kind, source_id, target_ids in container.read_references():
        if kind == b"dimg":
            related_ids.update(target_ids)
        elif kind in (b"auxl", b"thmb"):
            related_ids.add(source_id)
    for item_id, item_type in container.read_item_types().items():
        if item_type in IMAGE_ITEMS and item_id not in related_ids:
            raise UnsupportedEditError("It has several images, which may need different angles.")
    return container


def _is_avif(container: HeifContainer) -> bool:
    return b"av01" in container.read_item_types().values()


def _get_payload(container: HeifContainer, item_id: int, kind: bytes) -> bytes | None:
    properties = map(container.get_property, container.associations.get(item_id, []))
    return dict(properties).get(kind)


def _find_attached_images(container: HeifContainer) -> list[int]:
    """Return the thumbnails, auxiliary images and gain maps that must align with the primary."""
    item_types = container.read_item_types()
    references = container.read_references()
    aligned_ids = {container.primary_id}
    for kind, source_id, target_ids in references:
        if kind == b"dimg" and item_types[source_id] == TONE_MAP_ITEM:
            aligned_ids.update([source_id, *target_ids])
    for expected_kind in (b"thmb", b"auxl"):  # a thumbnail may have its own alpha plane
        for kind, source_id, target_ids in references:
            if kind == expected_kind and aligned_ids.intersection(target_ids):
                aligned_ids.add(source_id)
    aligned_ids.remove(container.primary_id)
    return [item_id for item_id in sorted(aligned_ids) if item_types[item_id] != TONE_MAP_ITEM]


def _describe_attached_images(container: HeifContainer) -> list[str]:
    references = container.read_references()
    thumbnail_ids = {source_id for kind, source_id, _ in references if kind == b"thmb"}
    names = []
    for item_id in _find_attached_images(container):
        payload = _get_payload(container, item_id, b"auxC") or b""
        auxiliary_type = payload[4:].partition(b"\0")[0]
        if item_id in thumbnail_ids:
            names.append("thumbnail")
        elif not auxiliary_type or b"gainmap" in auxiliary_type:
            names.append("HDR gain map")
        elif auxiliary_type.endswith((b"auxid:2", b"depth")):
            names.append("depth map")
        elif auxiliary_type not in ALPHA_TYPES:
            names.append(f"auxiliary image {auxiliary_type.decode(errors='replace')}")
    return names


def _find_metadata(container: HeifContainer) -> dict[int, bytes]:
    """Return the type of each metadata item, except those that describe only other images."""
    item_types = container.read_item_types()
    metadata = {i: kind for i, kind in item_types.items() if kind in (EXIF_ITEM, XMP_ITEM)}
    for kind, source_id, target_ids in container.read_references():
        if kind == b"cdsc" and container.primary_id in target_ids:
            metadata[source_id] = item_types[source_id]
        elif kind == b"cdsc":
            metadata.pop(source_id, None)
    return metadata


def _split_exif_item(data: bytes) -> tuple[bytes, bytes]:
    """Return an EXIF item's header, and the TIFF structure after it."""
    header_size = 4 + int.from_bytes(data[:4])
    return data[:header_size], data[header_size:]


def _find_rotation_position(kinds: list[bytes]) -> int:
    """Return the index of `irot` among an item's properties, or where it must be inserted."""
    position = len(kinds)
    for kind in (b"imir", b"irot"):
        if kind in kinds:
            position = kinds.index(kind)
    if b"clap" in kinds[position:]:
        raise UnsupportedEditError("Its crop is defined after its rotation.")
    return position


def _replace_properties(container: HeifContainer, boxes: dict[int, bytes]) -> None:
    """Give each item in `boxes` that box, in place of its property of the same type."""
    changes = []
    expected_boxes = defaultdict(set)  # by property index
    for item_id, associations in container.associations.items():
        for association in associations:
            kind, payload = container.get_property(association)
            if item_id in boxes and boxes[item_id][4:8] == kind:
                changes.append((association, boxes[item_id]))
                expected_boxes[association.index].add(boxes[item_id])
            else:
                expected_boxes[association.index].add(make_box(kind, payload))
    for association, box in changes:
        if len(expected_boxes[association.index]) == 1:  # in place, so that no data moves
            container.properties[association.index - 1] = box
    for association, box in changes:
        if len(expected_boxes[association.index]) > 1:
            association.index = container.add_property(box)


def _swap_tone_map_sizes(container: HeifContainer) -> None:
    sizes = {}
    for item_id, item_type in container.read_item_types().items():
        size = _get_payload(container, item_id, b"ispe")
        if item_type == TONE_MAP_ITEM and size:
            sizes[item_id] = make_box(b"ispe", size[:4] + size[8:12] + size[4:8])
    _replace_properties(container, sizes)


def _encode_heic(content: bytes, edit: PixelEdit, metadata: dict[bytes, bytes]) -> bytes:
    source = pillow_heif.open_heif(io.BytesIO(content), convert_hdr_to_8bit=False)
    # The decoder has applied `irot` and `imir`.
    displayed_edit = replace(edit, transform=replace(edit.transform, orientation=1))
    pixels = displayed_edit.apply(np.asarray(source))
    result = pillow_heif.from_bytes(
        source.mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes()
    )
    result.info.update({key: source.info[key] for key in KEPT_HEIC_INFO if source.info.get(key)})
    output = io.BytesIO()
    result.save(
        output,
        quality=LOSSY_QUALITY,
        bit_depth=source.info["bit_depth"],
        exif=exif.PREFIX + metadata[EXIF_ITEM] if EXIF_ITEM in metadata else None,
        xmp=metadata.get(XMP_ITEM),
    )
    return output.getvalue()


def _encode_avif(source: HeifContainer, edit: PixelEdit, metadata: dict[bytes, bytes]) -> bytes:
    import imagecodecs

    if _get_payload(source, source.primary_id, b"clap"):
        raise UnsupportedEditError("Its crop can't be carried over to new pixels.")
    description = imagecodecs.avif_info(source.content)
    bit_depth = description["bitspersample"]
    pixels = edit.apply(imagecodecs.avif_decode(source.content), 2**bit_depth - 1)
    encoded = imagecodecs.avif_encode(
        pixels,
        LOSSY_QUALITY,
        bitspersample=bit_depth,
        pixelformat=description["pixelformat"],
        primaries=description["primaries"],
        transfer=description["transfer"],
        matrix=description["matrix"],
        iccprofile=description["iccprofile"],
    )
    container = HeifContainer(bytes(encoded))
    for association in source.associations[source.primary_id]:
        kind, payload = source.get_property(association)
        if kind in HDR_PROPERTIES:
            index = container.add_property(make_box(kind, payload))
            copied = Association(index, is_essential=False)
            container.associations[container.primary_id].append(copied)
    container.write_properties()
    for item_type, data in metadata.items():
        header = bytes(4) if item_type == EXIF_ITEM else b""  # the offset of the TIFF header
        container.add_metadata_item(item_type, header + data)
    return bytes(container.content)


def _append_trailer(encoded: bytes, source: bytes) -> bytes:
    """Append what follows the image data of `source`, such as a motion photo's video."""
    trailer_start = max(b.end for b in iterate_boxes(source) if b.kind in CONTAINER_BOXES)
    for box in iterate_boxes(source):
        if box.kind in (b"mpvd", b"sefd"):
            trailer_start = min(trailer_start, box.start)
    output = bytearray(encoded + source[trailer_start:])
    shift_video_pointer(output, trailer_start, len(encoded) - trailer_start)
    return bytes(output)

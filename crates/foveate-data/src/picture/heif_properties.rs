//! The size, crop, rotation and mirroring that a HEIF container gives its primary image.

use std::ops::Range;

use image::{DynamicImage, GenericImageView, RgbaImage};

/// Codecs pad an image to whole blocks of at most this side.
pub(super) const MAX_PADDING: u32 = 64;
/// The version and flags that start a full box.
const FULL_BOX_BYTES: usize = 4;

/// An ISO base media box, by its position in the file.
#[derive(Clone)]
struct MediaBox {
    name: [u8; 4],
    name_offset: usize,
    content: Range<usize>,
}

#[derive(Clone, Copy)]
enum Transform {
    /// `clap`: the width, the height, and the offset of the centre in x and y.
    Crop([f64; 4]),
    /// `irot`: quarter turns anticlockwise.
    Rotate(u8),
    /// `imir`
    Mirror { is_horizontal: bool },
}

pub(super) struct Properties {
    /// The primary image's size before its transforms.
    pub size: (u32, u32),
    /// The largest size of any item, as a tile may exceed its image.
    pub max_item_size: (u32, u32),
    transforms: Vec<Transform>,
    /// Where the names of all items' transform boxes are in the file.
    transform_offsets: Vec<usize>,
}

impl Properties {
    pub fn parse(file: &[u8]) -> Option<Self> {
        let find_box = |range: Range<usize>, name: &[u8; 4]| {
            list_boxes(file, range).find(|found| found.name == *name).map(|found| found.content)
        };
        let meta = find_box(0..file.len(), b"meta")?;
        let meta = meta.start + FULL_BOX_BYTES..meta.end;
        let mut primary = &file[find_box(meta.clone(), b"pitm")?];
        let version = take_integer(&mut primary, FULL_BOX_BYTES)? >> 24;
        let primary_id = take_integer(&mut primary, if version == 0 { 2 } else { 4 })?;
        let iprp = find_box(meta, b"iprp")?;
        let properties: Vec<_> = list_boxes(file, find_box(iprp.clone(), b"ipco")?).collect();
        let indices = list_boxes(file, iprp)
            .filter(|found| found.name == *b"ipma")
            .find_map(|found| find_associations(&file[found.content], primary_id))?;
        let own: Vec<_> = indices.iter().filter_map(|index| properties.get(index.checked_sub(1)?)).collect();

        let get_size = |property: &MediaBox| parse_size(property.name, &file[property.content.clone()]);
        let get_transform =
            |property: &MediaBox| parse_transform(property.name, &file[property.content.clone()]);
        let transform_boxes = properties.iter().filter(|property| get_transform(property).is_some());
        Some(Self {
            size: own.iter().copied().find_map(get_size)?,
            max_item_size: properties
                .iter()
                .filter_map(get_size)
                .max_by_key(|&(w, h)| u64::from(w) * u64::from(h))?,
            transforms: own.into_iter().filter_map(get_transform).collect(),
            transform_offsets: transform_boxes.map(|property| property.name_offset).collect(),
        })
    }

    /// A copy of `file` with `free` boxes in place of the transforms, which ffmpeg's versions apply differently.
    pub fn remove_transforms(&self, file: &[u8]) -> Vec<u8> {
        let mut copy = file.to_vec();
        self.transform_offsets.iter().for_each(|&offset| copy[offset..offset + 4].copy_from_slice(b"free"));
        copy
    }

    /// The upright image for the untransformed `decoded` one; `None` if that is not the whole primary image.
    pub fn apply_transforms(&self, decoded: &DynamicImage) -> Option<DynamicImage> {
        // Chroma subsampling may cost an odd side its last pixel.
        let is_whole = |side: u32, stated: u32| {
            (stated.saturating_sub(1)..stated.saturating_add(MAX_PADDING)).contains(&side)
        };
        (is_whole(decoded.width(), self.size.0) && is_whole(decoded.height(), self.size.1)).then_some(())?;
        let get_pixel =
            |x: u32, y: u32| decoded.get_pixel(x.min(decoded.width() - 1), y.min(decoded.height() - 1));
        let mut image = DynamicImage::from(RgbaImage::from_fn(self.size.0, self.size.1, get_pixel));
        for transform in &self.transforms {
            image = match *transform {
                Transform::Crop([width, height, x, y]) => {
                    let start = |side: u32, length: f64, offset: f64| {
                        ((f64::from(side) - length) / 2.0 + offset).min(f64::from(side) - length).max(0.0)
                            as u32
                    };
                    let (left, top) = (start(image.width(), width, x), start(image.height(), height, y));
                    image.crop_imm(left, top, width.round() as u32, height.round() as u32)
                }
                Transform::Rotate(1) => image.rotate270(),
                Transform::Rotate(2) => image.rotate180(),
                Transform::Rotate(3) => image.rotate90(),
                Transform::Rotate(_) => image,
                Transform::Mirror { is_horizontal: true } => image.fliph(),
                Transform::Mirror { is_horizontal: false } => image.flipv(),
            };
        }
        Some(image)
    }
}

/// Removes a big-endian integer of `byte_count` bytes from the start of `bytes`.
fn take_integer(bytes: &mut &[u8], byte_count: usize) -> Option<u64> {
    Some(bytes.split_off(..byte_count)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn list_boxes(file: &[u8], mut range: Range<usize>) -> impl Iterator<Item = MediaBox> {
    std::iter::from_fn(move || {
        let mut rest = file.get(range.clone())?;
        let short_length = take_integer(&mut rest, 4)?;
        let name = rest.split_off(..4)?.try_into().ok()?;
        let length = match short_length {
            0 => range.len(),
            1 => take_integer(&mut rest, 8)?.try_into().ok()?,
            length => length as usize,
        };
        let content = range.end - rest.len()..range.start.checked_add(length)?;
        (content.start <= content.end && content.end <= range.end).then_some(())?;
        let name_offset = std::mem::replace(&mut range.start, content.end) + 4;
        Some(MediaBox { name, name_offset, content })
    })
}

/// The one-based property indices that the content of an `ipma` box lists for `item_id`.
fn find_associations(mut ipma: &[u8], item_id: u64) -> Option<Vec<usize>> {
    let version_and_flags = take_integer(&mut ipma, FULL_BOX_BYTES)?;
    let id_bytes = if version_and_flags >> 24 == 0 { 2 } else { 4 };
    // The top bit marks a property as essential.
    let (index_bytes, mask) = if version_and_flags & 1 == 0 { (1, 0x7f) } else { (2, 0x7fff) };
    for _ in 0..take_integer(&mut ipma, 4)? {
        let (id, count) = (take_integer(&mut ipma, id_bytes)?, take_integer(&mut ipma, 1)?);
        let indices = (0..count).map(|_| Some((take_integer(&mut ipma, index_bytes)? & mask) as usize));
        let indices: Vec<_> = indices.collect::<Option<_>>()?;
        if id == item_id {
            return Some(indices);
        }
    }
    None
}

fn parse_size(name: [u8; 4], content: &[u8]) -> Option<(u32, u32)> {
    let mut sides = content.get(FULL_BOX_BYTES..).filter(|_| name == *b"ispe")?;
    Some((take_integer(&mut sides, 4)? as u32, take_integer(&mut sides, 4)? as u32))
}

fn parse_transform(name: [u8; 4], mut content: &[u8]) -> Option<Transform> {
    match &name {
        b"irot" => Some(Transform::Rotate(content.first()? & 3)),
        b"imir" => Some(Transform::Mirror { is_horizontal: content.first()? & 1 == 1 }),
        b"clap" => {
            let mut take_fraction = || {
                let (numerator, denominator) =
                    (take_integer(&mut content, 4)?, take_integer(&mut content, 4)?);
                (denominator > 0).then(|| f64::from(numerator as i32) / denominator as f64)
            };
            let crop = [take_fraction()?, take_fraction()?, take_fraction()?, take_fraction()?];
            (crop[0] >= 1.0 && crop[1] >= 1.0).then_some(Transform::Crop(crop))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use image::GrayImage;

    use super::*;

    fn create_box(name: &[u8; 4], content: &[u8]) -> Vec<u8> {
        [&(content.len() as u32 + 8).to_be_bytes(), name, content].concat()
    }

    fn encode_words(words: &[i32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_be_bytes()).collect()
    }

    /// A file whose primary image is 3x2 with `transforms`, and whose thumbnail is rotated by half a turn.
    fn create_file(transforms: &[Vec<u8>]) -> Vec<u8> {
        let ipco =
            [create_box(b"irot", &[2]), create_box(b"ispe", &encode_words(&[0, 3, 2])), transforms.concat()];
        let mut ipma =
            [encode_words(&[0, 2]), vec![0, 1, 1, 0x81, 0, 2, transforms.len() as u8 + 1, 2]].concat();
        ipma.extend((0x83..).take(transforms.len()));
        let iprp = [create_box(b"ipco", &ipco.concat()), create_box(b"ipma", &ipma)].concat();
        let meta =
            [vec![0; 4], create_box(b"pitm", &[0, 0, 0, 0, 0, 2]), create_box(b"iprp", &iprp)].concat();
        [create_box(b"ftyp", b"heic"), create_box(b"meta", &meta)].concat()
    }

    /// The width and pixels of the upright image, for the decoded rows `1 2 3` and `4 5 6`.
    fn transform(file: &[u8]) -> (u32, Vec<u8>) {
        let decoded = GrayImage::from_raw(3, 2, vec![1, 2, 3, 4, 5, 6]).unwrap().into();
        let image = Properties::parse(file).unwrap().apply_transforms(&decoded).unwrap().into_rgb8();
        (image.width(), image.pixels().map(|pixel| pixel[0]).collect())
    }

    #[test]
    fn the_primary_images_transforms_apply_in_order() {
        let crop = create_box(b"clap", &encode_words(&[2, 1, 2, 1, -1, 2, 0, 1]));
        let cases = [
            (vec![], (3, vec![1, 2, 3, 4, 5, 6])),
            (vec![create_box(b"irot", &[1])], (2, vec![3, 6, 2, 5, 1, 4])),
            (vec![create_box(b"imir", &[0])], (3, vec![4, 5, 6, 1, 2, 3])),
            (vec![crop, create_box(b"irot", &[3]), create_box(b"imir", &[1])], (2, vec![1, 4, 2, 5])),
        ];
        for (transforms, expected) in cases {
            let file = create_file(&transforms);
            assert_eq!(transform(&file), expected);
            let untransformed = Properties::parse(&file).unwrap().remove_transforms(&file);
            assert_eq!(transform(&untransformed), (3, vec![1, 2, 3, 4, 5, 6]));
        }
    }

    #[test]
    fn a_truncated_file_or_a_single_tile_is_rejected() {
        let file = create_file(&[]);
        assert!((0..file.len()).all(|length| Properties::parse(&file[..length]).is_none()));
        assert!(Properties::parse(&file).unwrap().apply_transforms(&GrayImage::new(1, 1).into()).is_none());
    }
}

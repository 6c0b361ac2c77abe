//! Label formats. A reader fills a [`Draft`](draft::Draft) and a writer empties an [`Export`](export::Export);
//! what all formats share is done once, in those two.

mod aliases;
mod coco;
mod codec;
mod convert;
mod coordinates;
mod cvat;
mod cvat_frames;
mod detect;
mod draft;
mod entry;
mod export;
mod flag_lists;
mod kitti;
mod labelme;
mod pseudo_labels;
mod registry;
mod rle;
mod root;
mod sidecar;
mod split_lists;
mod tree;
mod voc;
mod xml;
mod yolo;
mod yolo_config;
mod yolo_index;
mod yolo_line;
mod yolo_sources;

pub use self::kitti::KittiLine;

//! Files as users bring them, each against the result of its clean twin.

mod coco;
mod containers;
mod convert;
mod fuzz;
mod images;
mod kitti;
mod labelme_cvat;
mod large_images;
mod leaks;
mod names_and_text;
mod outputs;
mod pairing;
mod pseudo_labels;
mod splits;
mod support;
mod tool_exports;
mod voc;
mod yolo;

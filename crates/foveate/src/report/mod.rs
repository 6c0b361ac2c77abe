//! Results for people and programs: HTML pages, plain text and JSON.

pub(crate) mod html;
pub mod json;
pub(crate) mod summary;
pub mod text;

//! A small XML tree with line numbers. Custom entities are never expanded.

use std::path::Path;

use encoding_rs::UTF_8;
use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};

use crate::error::{Error, Result};
use crate::{files, limits, text};

#[derive(Debug, Default)]
pub(super) struct Element {
    pub name: String,
    pub line: usize,
    pub children: Vec<Element>,
    attributes: Vec<(String, String)>,
    text: String,
}

impl Element {
    /// The root element of a file.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::read(path, limits::LABEL_BYTES)?;
        let declared = match Reader::from_reader(bytes.as_slice()).read_event() {
            Ok(Event::Decl(declaration)) => declaration.encoding().and_then(Result::ok).and_then(|label| {
                // A declaration that can be read as ASCII is not in UTF-16, whatever it says.
                encoding_rs::Encoding::for_label(label.as_bytes()).map(encoding_rs::Encoding::output_encoding)
            }),
            _ => None,
        };
        let source = text::decode(path, &bytes, declared.unwrap_or(UTF_8))?;
        let mut line = 1;
        parse(&source, &mut line).map_err(|cause| Error::at(path, line, format!("bad XML: {cause}")))
    }

    /// The direct children of this name.
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Element> {
        self.children.iter().filter(move |child| child.name.eq_ignore_ascii_case(name))
    }

    pub fn child(&self, name: &str) -> Option<&Element> {
        self.children.iter().find(|child| child.name.eq_ignore_ascii_case(name))
    }

    pub fn text(&self) -> &str {
        self.text.trim()
    }

    /// The text of a child, unless it is absent or blank.
    pub fn text_of(&self, name: &str) -> Option<&str> {
        self.child(name).map(Element::text).filter(|text| !text.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    fn open(tag: &BytesStart, line: usize) -> Result<Self, Cause> {
        let mut attributes = Vec::new();
        // The check for repeated names takes quadratic time.
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute?;
            let value = unescape(&attribute.value)?.into_owned();
            attributes.push((attribute.key.as_ref().to_owned(), value));
        }
        Ok(Self { name: tag.local_name().as_ref().to_owned(), line, attributes, ..Self::default() })
    }
}

type Cause = Box<dyn std::error::Error>;

/// Keeps `line` at the line being read, for the caller's message.
fn parse(source: &str, line: &mut usize) -> Result<Element, Cause> {
    let mut reader = Reader::from_str(source);
    reader.config_mut().expand_empty_elements = true;
    let (mut current, mut parents) = (Element::default(), Vec::new());
    let mut counted = 0;
    loop {
        let position = (reader.buffer_position() as usize).clamp(counted, source.len());
        *line += source.as_bytes()[counted..position].iter().filter(|&&byte| byte == b'\n').count();
        counted = position;
        match reader.read_event()? {
            Event::Start(_) if parents.len() == limits::NESTING => {
                return Err(format!("nested deeper than the limit of {} levels", limits::NESTING).into());
            }
            Event::Start(_) if parents.is_empty() && !current.children.is_empty() => {
                return Err("more than one root element".into());
            }
            Event::Start(tag) => parents.push(std::mem::replace(&mut current, Element::open(&tag, *line)?)),
            Event::End(_) => {
                let closed =
                    std::mem::replace(&mut current, parents.pop().ok_or("an end tag with no start")?);
                current.children.push(closed);
            }
            Event::Text(text) => current.text.push_str(&text),
            Event::CData(text) => current.text.push_str(&text),
            Event::GeneralRef(name) => current.text.push_str(&unescape(&format!("&{};", &*name))?),
            Event::Eof if !parents.is_empty() => {
                return Err(format!("<{}> is never closed", current.name).into());
            }
            Event::Eof => return current.children.pop().ok_or("the file has no element".into()),
            _ => {}
        }
    }
}

/// `text` without the control codes that XML has no way to write.
pub(super) fn holdable(text: &str) -> String {
    text.replace(|c: char| c < ' ' && !matches!(c, '\t' | '\n' | '\r'), "_")
}

/// `text` as an element's text or an attribute's value.
pub(super) fn escape(text: &str) -> String {
    quick_xml::escape::escape(holdable(text))
        .replace('\n', "&#10;")
        .replace('\r', "&#13;")
        .replace('\t', "&#9;")
}

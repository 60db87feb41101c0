//! YAML as a tree in which every value is text and knows its line. A block named `001` stays `001`.

use std::collections::BTreeMap;
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError};

use super::Place;
use crate::Error;

const MAX_DEPTH: usize = 32;
/// Of all values, with aliases written out.
const MAX_WEIGHT: usize = 2 * super::MAX_BYTES;

#[derive(Debug, Clone)]
pub struct Node {
    pub place: Place,
    pub value: Rc<Value>,
    weight: usize,
}

#[derive(Debug)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    /// Keys and values by turns.
    Map(Vec<Node>),
}

struct Open {
    place: Place,
    is_map: bool,
    anchor: usize,
    items: Vec<Node>,
}

fn syntax_error(file: &Place, text: &str, error: &ScanError) -> Error {
    let has_tab = |line: &str| line[..line.len() - line.trim_start().len()].contains('\t');
    let is_of_tabs = matches!(
        error.kind(),
        ErrorKind::TabNotAllowed
            | ErrorKind::TabInBlockIndentation
            | ErrorKind::TabInIndentation
            | ErrorKind::TabInPlainScalar
    );
    match text.lines().position(has_tab).filter(|_| is_of_tabs) {
        Some(line) => file.at(line + 1).error("this line is indented with a tab, and YAML takes only spaces"),
        None => file.at(error.marker().line()).error(format!("this is not YAML: {}", error.info())),
    }
}

/// One node for each document.
pub fn parse(file: &Place, text: &str) -> Result<Vec<Node>, Error> {
    let (mut documents, mut open, mut anchors, mut total) =
        (Vec::new(), Vec::<Open>::new(), BTreeMap::<usize, Node>::new(), 0);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax_error(file, text, &error))?;
        let place = file.at(span.start.line());
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => {
                let is_null = style == ScalarStyle::Plain && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                let weight = 8 + text.len();
                total += weight;
                (
                    Node {
                        place,
                        weight,
                        value: Rc::new(if is_null { Value::Null } else { Value::Text(text.into()) }),
                    },
                    anchor,
                )
            }
            Event::Alias(id) => {
                let node = anchors.get(&id).ok_or_else(|| place.error("this alias refers to what contains it"))?;
                total += node.weight;
                (node.clone(), 0)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                if open.len() >= MAX_DEPTH {
                    return Err(place.error(format!("this is nested more than {MAX_DEPTH} deep")));
                }
                open.push(Open { place, is_map: matches!(event, Event::MappingStart(..)), anchor, items: Vec::new() });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { place, is_map, anchor, items }) = open.pop() else { continue };
                let weight = 8 + items.iter().map(|item| item.weight).sum::<usize>();
                (
                    Node { place, weight, value: Rc::new(if is_map { Value::Map(items) } else { Value::List(items) }) },
                    anchor,
                )
            }
            _ => continue,
        };
        if total > MAX_WEIGHT {
            return Err(file
                .at(span.start.line())
                .error(format!("the values pass the limit of {} MiB", MAX_WEIGHT >> 20)));
        }
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        open.last_mut().map_or(&mut documents, |parent| &mut parent.items).push(node);
    }
    Ok(documents)
}

impl Node {
    /// A list's items. Anything else is a list of itself, and nothing is an empty one.
    pub fn items(&self) -> &[Node] {
        match &*self.value {
            Value::Null => &[],
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn text(&self, what: &str) -> Result<(Place, String), Error> {
        match &*self.value {
            Value::Text(text) => Ok((self.place.clone(), text.trim().to_owned())),
            _ => Err(self.place.error(format!("{what} must be a single value"))),
        }
    }

    pub fn flag(&self, what: &str) -> Result<bool, Error> {
        match self.text(what)?.1.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" | "1" => Ok(true),
            "false" | "no" | "n" | "off" | "0" => Ok(false),
            other => Err(self.place.error(format!("{what} is true or false, not {other:?}"))),
        }
    }
}

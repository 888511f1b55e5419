//! Splits the JSON of a list into its items while it arrives, so that the whole list is never in memory.

use serde::Deserialize;
use shipshape_core::object::Object;

/// A list without its items.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Envelope {
    api_version: String,
    kind: String,
    metadata: ListMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMeta {
    pub resource_version: String,
    pub r#continue: Option<String>,
}

/// What remains of one page after its items have been handed out.
pub(super) struct Page {
    pub metadata: ListMeta,
    pub bytes_per_item: usize,
}

/// What one call of [`ListParser::feed`] has read.
pub(super) struct Progress {
    pub bytes_used: usize,
    /// The item that those bytes completed, if they did.
    pub item: Option<Object>,
}

/// Finds where each item of a list begins and ends. serde_json parses the items, and what is left around them.
#[derive(Default)]
pub(super) struct ListParser {
    /// How many objects and arrays are open.
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// `items` is the only array at the top of a list.
    is_in_items: bool,
    /// The bytes outside the items.
    envelope: Vec<u8>,
    /// What came before the items. A built-in kind's list names the kind there, and its items do not.
    head: Envelope,
    /// The bytes of the item that is open.
    item: Vec<u8>,
    item_count: usize,
    item_bytes: usize,
}

/// The depth between two items: inside the list, and inside its array.
const ITEMS_DEPTH: usize = 2;

impl ListParser {
    /// Reads up to the end of the next item, or of the chunk if that comes first.
    pub fn feed(&mut self, chunk: &[u8]) -> serde_json::Result<Progress> {
        for (position, &byte) in chunk.iter().enumerate() {
            if self.is_in_item() {
                let rest = &chunk[position..];
                let length = self.skip_item(rest);
                self.item.extend_from_slice(&rest[..length]);
                let item = if self.depth == ITEMS_DEPTH { Some(self.take_item()?) } else { None };
                return Ok(Progress { bytes_used: position + length, item });
            }
            self.read_outside_item(byte)?;
        }
        Ok(Progress { bytes_used: chunk.len(), item: None })
    }

    fn is_in_item(&self) -> bool {
        self.is_in_items && self.depth > ITEMS_DEPTH
    }

    /// The byte opens an item, belongs to the envelope, or stands between two items and is dropped.
    fn read_outside_item(&mut self, byte: u8) -> serde_json::Result<()> {
        self.track(byte);
        if self.is_in_item() {
            self.item.push(byte);
        } else if !self.is_in_items || self.depth < ITEMS_DEPTH {
            self.envelope.push(byte);
            self.is_in_items = byte == b'[' && self.depth == ITEMS_DEPTH && !self.is_in_string;
            if self.is_in_items {
                // Closing the array and the list makes valid JSON of what has come so far.
                self.head = serde_json::from_slice(&[self.envelope.as_slice(), b"]}"].concat())?;
            }
        }
        Ok(())
    }

    /// How many of these bytes belong to the item that is open.
    fn skip_item(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while let [byte, after @ ..] = rest {
            rest = after;
            let is_plain_text = self.is_in_string && !self.is_escaped && *byte != b'"' && *byte != b'\\';
            if is_plain_text {
                continue;
            }
            self.track(*byte);
            if self.depth == ITEMS_DEPTH {
                break;
            }
        }
        bytes.len() - rest.len()
    }

    /// Follows the strings and the nesting through one more byte.
    fn track(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    fn take_item(&mut self) -> serde_json::Result<Object> {
        let object = Object::parse(&self.item)?;
        self.item_count += 1;
        self.item_bytes += self.item.len();
        self.item.clear();
        let kind = self.head.kind.strip_suffix("List").unwrap_or(&self.head.kind);
        Ok(object.typed(&self.head.api_version, kind))
    }

    /// Fails if the list was cut short.
    pub fn finish(self) -> serde_json::Result<Page> {
        let envelope: Envelope = serde_json::from_slice(&self.envelope)?;
        Ok(Page { metadata: envelope.metadata, bytes_per_item: self.item_bytes / self.item_count.max(1) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    struct List {
        items: Vec<Value>,
        metadata: ListMeta,
    }

    fn parse(text: &str, chunk_size: usize) -> serde_json::Result<List> {
        let mut parser = ListParser::default();
        let mut items = vec![];
        for mut chunk in text.as_bytes().chunks(chunk_size) {
            while !chunk.is_empty() {
                let progress = parser.feed(chunk)?;
                items.extend(progress.item.map(|object| object.0));
                chunk = &chunk[progress.bytes_used..];
            }
        }
        Ok(List { items, metadata: parser.finish()?.metadata })
    }

    #[test]
    fn a_list_reads_the_same_wherever_its_chunks_end() {
        let data = json!({"a": "}]\"{[", "b": "\\", "c": [[{"items": []}], "é"]});
        let metadata = json!({"resourceVersion": "7", "continue": "[{\""});
        let typed = json!({"data": data, "apiVersion": "v1", "kind": "Map"});
        let built_in = json!({"kind": "MapList", "apiVersion": "v1", "metadata": metadata, "items": [{"data": data}, {"data": data}]});
        let custom = json!({"apiVersion": "v1", "items": [typed, typed], "kind": "MapList", "metadata": metadata});
        for text in [built_in.to_string(), format!("{built_in:#}\n"), custom.to_string()] {
            for chunk_size in 1..=text.len() {
                let List { items, metadata } = parse(&text, chunk_size).unwrap();
                assert_eq!(items, [typed.clone(), typed.clone()]);
                assert_eq!(metadata.resource_version, "7");
                assert_eq!(metadata.r#continue.as_deref(), Some("[{\""));
            }
        }
    }

    #[test]
    fn a_list_that_is_cut_short_is_an_error_and_an_empty_one_is_not() {
        let text = json!({"metadata": {}, "items": [{"a": 1}, {"b": 2}]}).to_string();
        for length in 0..text.len() {
            assert!(parse(&text[..length], 5).is_err(), "{}", &text[..length]);
        }
        for empty in [r#"{"items":[]}"#, r#"{"items":null}"#] {
            assert!(parse(empty, 5).unwrap().items.is_empty());
        }
    }
}

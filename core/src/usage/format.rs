//! The stored form of checkpoints, start-up needs and earlier blocks: a version byte, and then the value in postcard.
//!
//! Postcard stores no field names, so the order and the types of a stored struct's fields must never change.

use serde::{Serialize, de::DeserializeOwned};

/// A checkpoint nearly always fits, so its buffer need not grow.
const USUAL_MOST_BYTES: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("it has format version {0}, which another release wrote")]
    Version(u8),
    #[error("it is damaged: {0}")]
    Damaged(#[from] postcard::Error),
}

pub(super) fn encode(version: u8, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(USUAL_MOST_BYTES);
    bytes.push(version);
    postcard::to_extend(value, bytes).expect("plain numbers always serialise into a Vec")
}

pub(super) fn decode<T: DeserializeOwned>(version: u8, bytes: &[u8]) -> Result<T, FormatError> {
    match bytes.split_first() {
        Some((found, rest)) if *found == version => Ok(postcard::from_bytes(rest)?),
        Some((found, _)) => Err(FormatError::Version(*found)),
        None => Err(postcard::Error::DeserializeUnexpectedEnd.into()),
    }
}

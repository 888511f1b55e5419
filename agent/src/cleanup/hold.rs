//! The hold of one policy, which its worker shares with the set of all holds, and how holds tell objects apart.

pub use shipshape_core::holds::{Fingerprint, Hold};

/// The first eight bytes of the SHA-256 of an object's UID or name.
pub fn fingerprint(uid: &str) -> Fingerprint {
    Fingerprint::from_be_bytes(shipshape_transport::sha256(uid.as_bytes()).as_chunks().0[0])
}

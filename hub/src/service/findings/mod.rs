//! The fleet's waste: what the agents' surveys have found, and the containers whose advice is far from their requests.

mod listing;
mod sizes;
mod surveys;
#[cfg(test)]
mod tests;

pub(super) use listing::rank_index;
pub(super) use sizes::{of_size, replace_sizes};

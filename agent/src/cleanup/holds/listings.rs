//! The lists of due objects that people have been shown. An approval names one of them, and covers only its objects.

use std::{collections::VecDeque, time::Duration};

use shipshape_core::holds;
use tokio::time::Instant;

use crate::policy::PolicyId;

/// How long a person has to read a list and approve it.
const LIFETIME: Duration = Duration::from_secs(3600);
/// Beyond this, the oldest listings are forgotten early.
const MOST_BYTES: usize = 8 << 20;

pub type Listing = holds::Listing<PolicyId>;

fn bytes_of(listing: &Listing) -> usize {
    size_of::<Listing>() + listing.breadth.bytes() + size_of_val(&*listing.objects)
}

struct Remembered {
    id: String,
    made: Instant,
    listing: Listing,
}

#[derive(Default)]
pub struct Listings {
    oldest_first: VecDeque<Remembered>,
}

impl Listings {
    /// Returns the listing's id.
    pub fn remember(&mut self, listing: Listing) -> String {
        self.oldest_first.retain(|old| old.made.elapsed() < LIFETIME);
        let mut bytes = bytes_of(&listing) + self.oldest_first.iter().map(|old| bytes_of(&old.listing)).sum::<usize>();
        while bytes > MOST_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            bytes -= bytes_of(&oldest.listing);
        }
        let id = uuid::Uuid::new_v4().simple().to_string();
        self.oldest_first.push_back(Remembered { id: id.clone(), made: Instant::now(), listing });
        id
    }

    /// A listing serves one approval, and only of the policy that it was made for.
    pub fn take(&mut self, id: &str, policy: &PolicyId) -> Option<Listing> {
        let is_meant = |remembered: &Remembered| {
            remembered.id == id && remembered.listing.policy == *policy && remembered.made.elapsed() < LIFETIME
        };
        let position = self.oldest_first.iter().position(is_meant)?;
        self.oldest_first.remove(position).map(|remembered| remembered.listing)
    }
}

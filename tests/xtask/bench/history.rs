//! How long a page of a long history of deletions takes, with each filter.

use std::time::Instant;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use shipshape_lab::Database;
use shipshape_proto::v1::{ListDeletionsRequest, Query};

use super::{
    client::{self, Client},
    console::Console,
    figure::{Figure, Unit, median},
    gauge::milliseconds_since,
    size::Size,
    wait::{RUNTIME, progress},
};

/// A statement's plan may change at its sixth use on a connection, so each page is fetched well over six times.
const REPETITIONS: usize = 21;
const TRIAL_REPETITIONS: usize = 2;

struct Filter {
    description: &'static str,
    /// The API's `Query`, in YAML.
    query: String,
}

pub fn pages(size: &Size) -> Result<Vec<Figure>> {
    let records = size.count(10_000_000);
    let database = Database::start()?;
    let hub = database.hub("")?;
    progress(format!("loading {records} records"));
    database.sql(&format!(include_str!("history.sql"), records = records))?;
    let mut client = client::connect(&hub)?;
    let repetitions = if size.is_trial() { TRIAL_REPETITIONS } else { REPETITIONS };
    let mut figures = vec![];
    for filter in filters(records) {
        let work = format!("A page of {records} deletion records, by {}", filter.description);
        let milliseconds = median_page_milliseconds(&mut client, &filter, repetitions)?;
        figures.push(Figure::new(work, milliseconds, Unit::Milliseconds).at_most(100.0));
    }
    let console = Console::sign_in(&hub)?;
    let search = format!("/deletions?search=report-{}", (4_271_938 % records).max(1));
    for address in ["/deletions", &search] {
        figures.push(console.time(size, address, &format!("{records} deletion records"))?);
    }
    Ok(figures)
}

/// The values are those that history.sql makes.
fn filters(records: usize) -> Vec<Filter> {
    let filter = |description, query: &str| Filter { description, query: query.into() };
    let halfway = Timestamp::now() - SignedDuration::from_hours(24 * 45);
    vec![
        filter("cluster", "cluster: cluster-7"),
        filter("namespace", "namespace: team-7"),
        filter("cluster and namespace", "{cluster: cluster-7, namespace: team-7}"),
        filter("time", &format!("until: '{halfway}'")),
        filter("name", "name: nightly-report-7"),
        filter("a rare policy", "policy: default/policy-rare"),
        filter("a rare kind", "kind: rare"),
        filter("a common policy and kind", "{policy: policy-7, kind: job}"),
        filter("a rare label", "label: team=rare"),
        filter("a common label", "label: team=team-7"),
        filter("part of a name that all have", "search: report"),
        filter("part of one name", &format!("search: report-{}", (4_271_938 % records).max(1))),
        filter("part of one name, all of whose trigrams are common", &format!("search: report-{}", records - 1)),
    ]
}

fn median_page_milliseconds(client: &mut Client, filter: &Filter, repetitions: usize) -> Result<f64> {
    let query: Query = serde_saphyr::from_str(&filter.query)?;
    let mut times = vec![];
    for _ in 0..repetitions {
        let started = Instant::now();
        let request = ListDeletionsRequest { query: Some(query.clone()) };
        let page = RUNTIME.block_on(client.list_deletions(request))?.into_inner();
        ensure!(!page.items.is_empty(), "nothing matches {}", filter.query);
        times.push(milliseconds_since(started));
    }
    Ok(median(&times))
}

//! How long the console's pages take, for an admin who sees the whole fleet.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reqwest::{StatusCode, blocking::Client, header, redirect};
use shipshape_lab::Hub;
use shipshape_transport::ClientConfig;

use super::{
    figure::{Figure, Unit, percentile},
    fleet::Fleet,
    gauge::milliseconds_since,
    simulated::{HELD_POLICY, RETAINED_VOLUME},
    size::Size,
    wait::progress,
};

const LOADS: usize = 3;
/// The hub gives up on a call after 60 s, and then says so in the page.
const ANSWER_WITHIN: Duration = Duration::from_secs(180);
/// A page shows this markup in the place of a part that it could not load.
const FAILED_PART: &str = r#"role="alert"><strong>"#;

const POLICY: &str = "kind=GarbageCollectionPolicy&namespace=default&name=";

/// What follows /console in the address of each page, and of each view that makes other queries.
fn addresses(deletion_id: &str) -> Vec<String> {
    let fixed = [
        "",
        "?days=30",
        "?search=cluster-1",
        "/waste",
        "/waste?by=check",
        "/waste?by=cluster",
        "/waste?by=namespace",
        "/waste?by=label:team",
        "/waste?search=app-1",
        "/clean-up?check=unreferenced-configmaps&cluster=cluster-1&namespace=team-0",
        "/recommendations",
        "/recommendations?by=cluster",
        "/recommendations?by=namespace",
        "/recommendations?by=label:team",
        "/recommendations?search=app-1",
        "/workload?cluster=cluster-0&namespace=team-1&kind=Deployment&name=app-1",
        "/savings",
        "/savings?by=cluster",
        "/savings?by=namespace",
        "/savings?by=label:team",
        "/policies",
        "/preview",
        "/deletions",
        "/changes",
        "/volumes",
        "/budgets",
        "/budgets?name=fleet",
        "/halt",
        "/resume",
    ];
    let mut addresses = fixed.map(String::from).to_vec();
    addresses.extend(["policy", "undo"].map(|page| format!("/{page}?{POLICY}policy-0")));
    addresses.push(format!("/approve?{POLICY}{HELD_POLICY}"));
    addresses.push(format!("/free?cluster=cluster-0&name={RETAINED_VOLUME}"));
    addresses.extend(["deletion", "restore"].map(|page| format!("/{page}?id={deletion_id}")));
    addresses
}

pub fn pages(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let console = Console::sign_in(&fleet.hubs[0])?;
    let deletion_id = *fleet.agents[0].state.lock().deletion_ids.first().context("nothing has been deleted")?;
    let shape = fleet.shape();
    addresses(&deletion_id.to_string()).iter().map(|address| console.time(size, address, &shape)).collect()
}

pub struct Console {
    http: Client,
    url: String,
    cookie: String,
}

impl Console {
    pub fn sign_in(hub: &Hub) -> Result<Self> {
        let http = shipshape_lab::http_client().redirect(redirect::Policy::none()).timeout(ANSWER_WITHIN).build()?;
        let url = format!("http://{}/console", hub.http_address());
        let token = ClientConfig::read(&hub.admin_config())?.token;
        let response = http.post(format!("{url}/sign-in")).form(&[("token", token)]).send()?;
        let session = response.headers().get(header::SET_COOKIE).context("the console has refused the token")?;
        let cookie = session.to_str()?.split(';').next().unwrap_or_default().to_owned();
        Ok(Self { http, url, cookie })
    }

    /// The figure is the slowest of a few loads, so a cache cannot hide the first. `beside` says what the hub holds.
    pub fn time(&self, size: &Size, address: &str, beside: &str) -> Result<Figure> {
        let mut times = vec![];
        let mut is_whole = true;
        for _ in 0..size.rounds(LOADS) {
            let started = Instant::now();
            let request = self.http.get(format!("{}{address}", self.url)).header(header::COOKIE, &self.cookie);
            let response = request.send()?;
            let status = response.status();
            let page = response.text()?;
            let milliseconds = milliseconds_since(started);
            times.push(milliseconds);
            progress(format!("/console{address}: {milliseconds:.0} ms"));
            if status != StatusCode::OK || page.contains(FAILED_PART) {
                let problem = page.split_once(r#"role="alert">"#).and_then(|(_, rest)| rest.split("</p>").next());
                progress(format!("that page has failed, with {status}: {}", problem.unwrap_or_default()));
                is_whole = false;
                break;
            }
        }
        let work = format!("The page `/console{address}`, with {beside}");
        let figure = Figure::new(work, percentile(&times, 1.0), Unit::Milliseconds).at_most(1000.0);
        Ok(if is_whole { figure } else { figure.provided("with no error", false) })
    }
}

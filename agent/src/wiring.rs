//! Makes what the parts of an agent share, and gives each part only what it needs.

use std::sync::Arc;

use shipshape_core::{cleanup::Protections, waste::Settings};

use crate::{
    advice_cache::AdviceCache,
    authors::Authors,
    cleanup::{self, Cleanup},
    cluster::{Api, Lease, Owners, Watches},
    config::Config,
    error::Error,
    executor::{self, Executor},
    findings::Surveyor,
    journal::{Custody, Journal},
    link::{self, Link},
    metrics::Metrics,
    monitor,
    permits::Permits,
    pods::{self, Sizer},
    policies::{self, CurrentPolicies, Policies},
    rabbitmq, rightsizing,
    throttling_cache::ThrottlingCache,
    usage, webhook,
};

/// What lasts as long as the process, whether this replica leads or stands by.
pub struct Agent {
    pub api: Api,
    pub authors: Arc<Authors>,
    pub config: Arc<Config>,
    pub journal: Arc<Journal>,
    pub lease: Arc<Lease>,
    pub metrics: Arc<Metrics>,
    advice: Arc<AdviceCache>,
    owners: Arc<Owners>,
    policies: Arc<CurrentPolicies>,
    protections: Arc<Protections>,
    throttling: Arc<ThrottlingCache>,
    unsent_usage: Arc<usage::Unsent>,
}

impl Agent {
    pub async fn open(config: Config) -> Result<Self, Error> {
        let config = Arc::new(config);
        let api = Api::connect(&config).await?;
        let journal =
            Journal::open(&config.state_dir, config.journal_max_bytes).await?.with_custody(Custody::of(&config));
        let metrics = Metrics::new();
        metrics.journal_max_bytes.set(config.journal_max_bytes as i64);
        let protections = config.protections();
        Ok(Self {
            authors: Arc::new(Authors::new(api.clone(), config.clone())),
            lease: Arc::new(Lease::new(api.clone(), &config.namespace, &journal)),
            journal: Arc::new(journal),
            metrics: Arc::new(metrics),
            advice: Arc::new(AdviceCache::new(config.usage_interval)),
            owners: Arc::default(),
            policies: Arc::default(),
            protections: Arc::new(protections),
            throttling: Arc::default(),
            unsent_usage: Arc::default(),
            api,
            config,
        })
    }

    /// From now on, the webhooks and the executor go by the set that this returns.
    pub async fn load_policies(&self, watches: &Watches, permits: Arc<Permits>) -> Result<Arc<Policies>, Error> {
        let context = policies::Context {
            api: self.api.clone(),
            authors: self.authors.clone(),
            config: self.config.clone(),
            lease: self.lease.clone(),
            metrics: self.metrics.clone(),
        };
        let policies = Policies::load(context, watches, permits).await?;
        self.policies.set(&policies);
        Ok(policies)
    }

    pub fn executor(&self, permits: Arc<Permits>) -> Executor {
        Executor::new(executor::Context {
            api: self.api.clone(),
            config: self.config.clone(),
            journal: self.journal.clone(),
            lease: self.lease.clone(),
            metrics: self.metrics.clone(),
            permits,
            policies: self.policies.clone(),
            protections: self.protections.clone(),
        })
    }

    /// `None` if the agent has no hub.
    pub fn link(&self, cluster_uid: String) -> Option<Link> {
        let address = self.config.hub.clone()?;
        let context = link::Context {
            advice: self.advice.clone(),
            api: self.api.clone(),
            config: self.config.clone(),
            journal: self.journal.clone(),
            lease: self.lease.clone(),
            metrics: self.metrics.clone(),
        };
        Some(Link::new(context, address, cluster_uid))
    }

    pub fn cleanup(&self, watches: &Arc<Watches>, policies: &Arc<Policies>, executor: &Arc<Executor>) -> Arc<Cleanup> {
        let context = cleanup::Context {
            api: self.api.clone(),
            config: self.config.clone(),
            lease: self.lease.clone(),
            metrics: self.metrics.clone(),
            protections: self.protections.clone(),
        };
        Cleanup::new(context, watches.clone(), policies.clone(), executor.clone())
    }

    pub fn sizer(&self, watches: &Arc<Watches>, policies: &Arc<Policies>, executor: &Arc<Executor>) -> Arc<Sizer> {
        Sizer::new(self.sizing_context(), watches.clone(), policies.clone(), executor.clone())
    }

    fn sizing_context(&self) -> pods::Context {
        pods::Context {
            advice: self.advice.clone(),
            api: self.api.clone(),
            config: self.config.clone(),
            metrics: self.metrics.clone(),
            owners: self.owners.clone(),
            protections: self.protections.clone(),
            throttling: self.throttling.clone(),
        }
    }

    pub fn rabbitmq_context(&self, policies: &Arc<Policies>, executor: &Arc<Executor>) -> rabbitmq::Context {
        rabbitmq::Context {
            api: self.api.clone(),
            config: self.config.clone(),
            executor: executor.clone(),
            policies: policies.clone(),
            protections: self.protections.clone(),
        }
    }

    pub fn rightsizing_context(&self) -> rightsizing::Context {
        rightsizing::Context {
            advice: self.advice.clone(),
            api: self.api.clone(),
            config: self.config.clone(),
            lease: self.lease.clone(),
        }
    }

    pub fn surveyor(&self) -> Surveyor {
        let settings = Settings {
            namespace: None,
            protections: self.protections.clone(),
            conventions: Arc::new(self.config.conventions.clone()),
        };
        Surveyor { api: self.api.clone(), settings, interval: self.config.survey_interval }
    }

    pub fn usage_context(&self) -> usage::Context {
        usage::Context {
            advice: self.advice.clone(),
            api: self.api.clone(),
            config: self.config.clone(),
            owners: self.owners.clone(),
            unsent: self.unsent_usage.clone(),
        }
    }

    pub fn webhook_context(&self) -> webhook::Context {
        webhook::Context {
            api: self.api.clone(),
            config: self.config.clone(),
            journal: self.journal.clone(),
            policies: self.policies.clone(),
            sizing: self.sizing_context(),
        }
    }

    pub fn monitor_context(&self) -> monitor::Context {
        monitor::Context { journal: self.journal.clone(), lease: self.lease.clone(), metrics: self.metrics.clone() }
    }
}

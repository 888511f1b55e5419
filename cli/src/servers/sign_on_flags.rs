//! The hub's flags for single sign-on.

use std::{path::PathBuf, time::Duration};

use clap::{Args, builder::NonEmptyStringValueParser};
use shipshape_hub::{ProviderSettings, SignOnSettings};

use crate::times::duration;

#[derive(Args)]
pub struct SignOnFlags {
    /// The OpenID provider with which people sign in. Its client needs the redirect URI CONSOLE_URL/console/oidc/callback
    #[arg(long, env = "SHIPSHAPE_OIDC_ISSUER", value_name = "URL", requires = "oidc_client_id")]
    oidc_issuer: Option<String>,
    /// The hub's client at that provider
    #[arg(long, env = "SHIPSHAPE_OIDC_CLIENT_ID", value_name = "ID", requires = "oidc_issuer", value_parser = NonEmptyStringValueParser::new())]
    oidc_client_id: Option<String>,
    /// Holds that client's secret, and is read at each sign-in. A public client has none
    #[arg(long, env = "SHIPSHAPE_OIDC_CLIENT_SECRET_FILE", value_name = "FILE", requires = "oidc_issuer")]
    oidc_client_secret_file: Option<PathBuf>,
    /// The provider's CA, in PEM [default: the system's roots]
    #[arg(long, env = "SHIPSHAPE_OIDC_CA_FILE", value_name = "FILE", requires = "oidc_issuer")]
    oidc_ca_file: Option<PathBuf>,
    /// The scopes to ask for [default: openid, email and profile, and groups if the provider lists it]
    #[arg(long, env = "SHIPSHAPE_OIDC_SCOPES", value_name = "SCOPE", value_delimiter = ',', requires = "oidc_issuer")]
    oidc_scopes: Vec<String>,
    /// The claim that names a person in the audit
    #[arg(long, env = "SHIPSHAPE_OIDC_NAME_CLAIM", value_name = "CLAIM", default_value = "email")]
    oidc_name_claim: String,
    /// The claim that has a person's groups
    #[arg(long, env = "SHIPSHAPE_OIDC_GROUPS_CLAIM", value_name = "CLAIM", default_value = "groups")]
    oidc_groups_claim: String,
    /// Give `shipshape login` a device code of the hub's own, even if the provider has a device grant
    #[arg(long, env = "SHIPSHAPE_OIDC_OWN_DEVICE_CODE")]
    oidc_own_device_code: bool,
    /// How long a sign-in lasts, in the console and in a terminal
    #[arg(long, env = "SHIPSHAPE_SESSION_LIFETIME", value_name = "TIME", default_value = "12h", value_parser = duration)]
    session_lifetime: Duration,
    /// YAML with further issuers to trust, and the bindings that give people and jobs their roles. It is read again when it changes
    #[arg(long, env = "SHIPSHAPE_ACCESS_FILE", value_name = "FILE")]
    access_file: Option<PathBuf>,
}

impl SignOnFlags {
    pub fn into_settings(self) -> SignOnSettings {
        let mut settings = SignOnSettings::default();
        settings.session_lifetime = self.session_lifetime;
        settings.access_file = self.access_file;
        if let Some(issuer) = self.oidc_issuer
            && let Some(client_id) = self.oidc_client_id
        {
            let mut provider = ProviderSettings::new(issuer, client_id);
            provider.client_secret_file = self.oidc_client_secret_file;
            provider.ca_file = self.oidc_ca_file;
            provider.scopes =
                self.oidc_scopes.iter().flat_map(|list| list.split_whitespace()).map(String::from).collect();
            provider.name_claim = self.oidc_name_claim;
            provider.groups_claim = self.oidc_groups_claim;
            provider.own_device_code = self.oidc_own_device_code;
            settings.provider = Some(provider);
        }
        settings
    }
}

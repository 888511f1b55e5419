//! The configuration file in which a session is kept. A static token is never lost to one, because the file may be its
//! only copy.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use shipshape_transport::ClientConfig;

use crate::{client::hub::settings::read_config, paths};

pub struct SessionFile {
    pub path: PathBuf,
    current: Option<ClientConfig>,
    /// The file that the user chose, if it has a static token. It is only read.
    chosen_static: Option<ClientConfig>,
}

impl SessionFile {
    /// The session is kept in the `chosen` file, unless that has a static token, and otherwise in the default one.
    pub fn find(chosen: Option<PathBuf>) -> Result<Self> {
        let mut chosen_static = None;
        if let Some(path) = chosen {
            match read_if_there(&path)? {
                Some(config) if config.static_token().is_some() => chosen_static = Some(config),
                current => return Ok(Self { path, current, chosen_static }),
            }
        }
        let path = paths::client_config()?;
        Ok(Self { current: read_if_there(&path)?, path, chosen_static })
    }

    /// The hubs that the user has used, starting with the one that commands talk to now.
    pub fn remembered(&self) -> Vec<&ClientConfig> {
        self.chosen_static.iter().chain(&self.current).collect()
    }

    pub fn with_session(&self) -> Option<&ClientConfig> {
        self.current.as_ref().filter(|config| has_only_a_session(config))
    }

    /// Returns the configuration that was replaced, if it had a session.
    pub fn save(&self, config: &ClientConfig) -> Result<Option<ClientConfig>> {
        // The file may have changed while the person was signing in.
        let previous = read_if_there(&self.path)?;
        if let Some(previous) = previous.as_ref().filter(|previous| previous.static_token().is_some()) {
            let kept = self.set_aside(previous)?;
            let path = self.path.display();
            let kept = kept.display();
            eprintln!("The static token that was in {path} is now in {kept}. Give that file in --config to use it.");
        }
        config.write(&self.path).with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(previous.filter(has_only_a_session))
    }

    /// Gives the file a name of its own, and returns that.
    fn set_aside(&self, config: &ClientConfig) -> Result<PathBuf> {
        let mut kept = self.path.with_file_name("static-token.yaml");
        for number in 2.. {
            let is_free = fs::symlink_metadata(&kept).is_err();
            if is_free {
                fs::rename(&self.path, &kept).with_context(|| format!("cannot move {}", self.path.display()))?;
                break;
            }
            if !kept.is_symlink() && ClientConfig::read(&kept).is_ok_and(|earlier| earlier == *config) {
                break;
            }
            kept.set_file_name(format!("static-token-{number}.yaml"));
        }
        Ok(kept)
    }
}

fn has_only_a_session(config: &ClientConfig) -> bool {
    config.static_token().is_none() && config.session().is_some()
}

/// An empty file, as `mktemp` makes one, has nothing to lose. Any other file that cannot be read is an error.
fn read_if_there(path: &Path) -> Result<Option<ClientConfig>> {
    let is_empty = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == 0);
    if is_empty || !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
        return Ok(None);
    }
    read_config(path).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_static_token_is_kept_once_and_no_other_file_is_replaced() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = SessionFile { path: folder.path().join("config.yaml"), current: None, chosen_static: None };
        let session = ClientConfig::with_session("https://hub".into(), "pem".into(), Some("session".into()));
        for token in ["first", "second", "first"] {
            ClientConfig::new("https://hub".into(), "pem".into(), token.into()).write(&file.path)?;
            assert!(file.save(&session)?.is_none(), "a static token is not a session to end");
        }
        assert_eq!(read_config(&folder.path().join("static-token.yaml"))?.token, "first");
        assert_eq!(read_config(&folder.path().join("static-token-2.yaml"))?.token, "second");
        assert_eq!(fs::read_dir(&folder)?.count(), 3);
        assert!(file.save(&session)? == Some(session.clone()));

        fs::write(&file.path, "kind: Config")?;
        assert!(file.save(&session).is_err());
        assert_eq!(fs::read_to_string(&file.path)?, "kind: Config");
        Ok(())
    }
}

//! Posting JSON to a reward's server, with retries, and without ever showing a credential.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};
use rlhf_format::UsageError;
use serde_json::Value;

use super::RewardSettings;
use super::exchange::excerpt;
use super::records::LONGEST_ANSWER;
use super::settings::needed;

/// The settings that a client takes, without `reward-`.
pub const SETTINGS: [&str; 4] = ["url", "key-env", "timeout", "retries"];
const DEFAULT_KEY_VARIABLE: &str = "RLHF_REWARD_KEY";
const DEFAULT_RETRIES: usize = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const HIDDEN: &str = "***";

pub struct Client {
    pub url: Url,
    /// The URL as it may be printed and stored.
    pub shown: String,
    /// A server may quote these back in an error.
    secrets: Vec<String>,
    headers: HeaderMap,
    timeout: Duration,
    retries: usize,
}

struct Answer {
    status: StatusCode,
    retry_after: Option<Duration>,
    text: String,
}

impl Client {
    /// Leaves only [`Self::shown`] in the settings.
    pub fn new(settings: &mut RewardSettings, user: &str) -> Result<Self> {
        let url = Url::parse(&needed(&settings.reward_url, user, "reward-url")?).ok();
        let Some(url) = url.filter(|url| ["http", "https"].contains(&url.scheme())) else {
            bail!(UsageError("--reward-url is not a URL that starts with http:// or https://".into()));
        };
        let (shown, mut secrets) = without_secrets(&url);
        ensure!(
            !secrets.iter().any(|secret| secret == HIDDEN),
            UsageError(format!(
                "a run's config has {HIDDEN} for its URL's credentials; give --reward-url in full again"
            ))
        );
        // Hiding a short value, such as a version's, would only garble messages.
        secrets.retain(|secret| secret.len() >= 4);
        let mut headers = HeaderMap::new();
        if let Some(key) = key(settings)? {
            let header = HeaderValue::try_from(format!("Bearer {key}"));
            headers.insert(AUTHORIZATION, header.context("the reward's key has a control character")?);
            secrets.insert(0, key);
        }
        settings.reward_url = Some(shown.clone());
        let retries = *settings.reward_retries.get_or_insert(DEFAULT_RETRIES);
        Ok(Self { url, shown, secrets, headers, timeout: settings.timeout(), retries })
    }

    pub fn hide(&self, text: &str) -> String {
        self.secrets.iter().fold(text.into(), |text, secret| text.replace(secret, HIDDEN))
    }

    /// The answer to each body in turn, with up to `at_once` in flight.
    pub fn post(&self, bodies: impl IntoIterator<Item = Value>, at_once: usize) -> Result<Vec<String>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            // A server would close connections that idle through a round, so none is kept between batches.
            // A redirect could take the responses to another server.
            let builder =
                reqwest::Client::builder().default_headers(self.headers.clone()).redirect(Policy::none());
            let client = builder.timeout(self.timeout).build()?;
            stream::iter(bodies).map(|body| self.insist(&client, body)).buffered(at_once).try_collect().await
        })
    }

    async fn insist(&self, client: &reqwest::Client, body: Value) -> Result<String> {
        let (mut pause, mut tries) = (FIRST_PAUSE, 1);
        loop {
            let (fault, retry_after) = match self.ask(client, &body).await {
                Ok(Answer { status, text, .. }) if status.is_success() => return Ok(text),
                Ok(Answer { status, retry_after, text }) => {
                    let fault = anyhow!("the server answered {status}: {}", excerpt(&self.hide(&text)));
                    if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
                        return Err(fault);
                    }
                    (fault, retry_after)
                }
                Err(error) if error.is_timeout() => {
                    bail!("it timed out: no answer in {} s; raise --reward-timeout", self.timeout.as_secs())
                }
                // Nothing was sent, so asking again cannot score a batch twice.
                Err(error) if error.is_connect() => (error.without_url().into(), None),
                Err(error) => return Err(error.without_url().into()),
            };
            if tries > self.retries {
                return Err(fault.context(format!("giving up after try {tries}")));
            }
            tokio::time::sleep(retry_after.unwrap_or(pause).min(LONGEST_PAUSE)).await;
            (pause, tries) = (pause.saturating_mul(2), tries + 1);
        }
    }

    async fn ask(&self, client: &reqwest::Client, body: &Value) -> reqwest::Result<Answer> {
        let mut response = client.post(self.url.clone()).json(body).send().await?;
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let mut bytes = Vec::new();
        while bytes.len() < LONGEST_ANSWER
            && let Some(chunk) = response.chunk().await?
        {
            bytes.extend(chunk);
        }
        let text = String::from_utf8_lossy(&bytes).into();
        Ok(Answer { status: response.status(), retry_after: seconds.map(Duration::from_secs), text })
    }
}

fn key(settings: &RewardSettings) -> Result<Option<String>> {
    let key = env::var(settings.reward_key_env.as_deref().unwrap_or(DEFAULT_KEY_VARIABLE));
    let key = key.ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
    // The name is not quoted, in case it is the key itself.
    ensure!(
        key.is_some() || settings.reward_key_env.is_none(),
        UsageError("--reward-key-env must name an environment variable that is set".into())
    );
    Ok(key)
}

/// The URL without its user, password and query values, any of which may be a credential; and those.
fn without_secrets(url: &Url) -> (String, Vec<String>) {
    let mut secrets: Vec<String> =
        [url.password().unwrap_or_default(), url.username()].map(Into::into).into();
    let mut shown = url.clone();
    shown.set_fragment(None);
    if secrets.iter().any(|secret| !secret.is_empty()) {
        let _ = shown.set_username(HIDDEN).and(shown.set_password(None));
    }
    if let Some(query) = url.query() {
        let hide = |pair: &str| {
            let (name, value) = pair.split_at(pair.find('=').map_or(0, |at| at + 1));
            secrets.push(value.into());
            format!("{name}{HIDDEN}")
        };
        shown.set_query(Some(&query.split('&').map(hide).collect::<Vec<_>>().join("&")));
        secrets.extend(url.query_pairs().map(|(_, decoded)| decoded.into()));
    }
    (shown.into(), secrets)
}

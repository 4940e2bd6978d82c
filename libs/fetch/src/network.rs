//! Calls to addresses that callers choose. Only public ones are reached, and those that an admin allows.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use reqwest::{
    Client, RequestBuilder,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect::Policy,
};
use url::{Host, Url};

/// IANA's special-purpose ranges that are not reachable from everywhere, and those that embed an IPv4 address.
const NOT_PUBLIC: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
    192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
    ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";

const REFUSAL: &str = "that is a private address; an admin allows such with --allow-network";
const MOST_REDIRECTS: usize = 10;
const SILENCE: Duration = Duration::from_secs(60);

static PRIVATE: LazyLock<Vec<IpNet>> =
    LazyLock::new(|| NOT_PUBLIC.split_whitespace().map(|range| parse(range).expect("a range")).collect());

/// A range, or one address.
pub fn parse(text: &str) -> Result<IpNet> {
    text.parse()
        .ok()
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        .context("expected an address, or a range such as 10.0.0.0/8")
}

#[derive(Clone)]
struct Guard(Arc<[IpNet]>);

impl Guard {
    fn ensure_allowed(&self, address: IpAddr) -> Result<()> {
        let is_in = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address.to_canonical()));
        ensure!(!is_in(&PRIVATE) || is_in(&self.0), REFUSAL);
        Ok(())
    }

    /// An address in a URL is never looked up, so the resolver does not see it.
    fn ensure_host_allowed(&self, url: &Url) -> Result<()> {
        match url.host() {
            Some(Host::Ipv4(address)) => self.ensure_allowed(address.into()),
            Some(Host::Ipv6(address)) => self.ensure_allowed(address.into()),
            _ => Ok(()),
        }
    }
}

/// The connection goes to the very addresses that were checked, so a name cannot change in between.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            let allowed: Vec<_> =
                found.iter().copied().filter(|address| guard.ensure_allowed(address.ip()).is_ok()).collect();
            if let (Some(address), true) = (found.first(), allowed.is_empty()) {
                guard.ensure_allowed(address.ip())?;
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

pub(crate) fn is_refusal(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| error.source()).any(|error| error.to_string() == REFUSAL)
}

pub struct Network {
    /// Absent where the user, or the machine's own settings, choose the address.
    guard: Option<Guard>,
    direct: OnceLock<Client>,
}

impl Network {
    pub fn new(allowed: Vec<IpNet>) -> Self {
        Self { guard: Some(Guard(allowed.into())), direct: OnceLock::new() }
    }

    pub fn unguarded() -> Self {
        Self { guard: None, direct: OnceLock::new() }
    }

    /// Follows no redirect, and waits as long as each request says.
    pub fn patient(&self) -> Client {
        self.client(Policy::none(), Duration::from_secs(3600))
    }

    fn client(&self, redirects: Policy, silence: Duration) -> Client {
        let builder =
            Client::builder().redirect(redirects).connect_timeout(Duration::from_secs(10)).read_timeout(silence);
        // A proxy would choose an address past the guard.
        let builder = self.guard.iter().fold(builder, |builder, guard| builder.dns_resolver(guard.clone()).no_proxy());
        builder
            .referer(false)
            .user_agent(concat!("luthier/", env!("CARGO_PKG_VERSION")))
            .build()
            .expect("the TLS library starts")
    }

    /// Follows no redirect.
    pub(crate) fn direct(&self) -> Client {
        self.direct.get_or_init(|| self.client(Policy::none(), SILENCE)).clone()
    }

    /// Follows redirects to addresses that are allowed.
    pub(crate) fn downloads(&self) -> Client {
        let guard = self.guard.clone();
        let redirects = Policy::custom(move |attempt| {
            match guard.iter().try_for_each(|guard| guard.ensure_host_allowed(attempt.url())) {
                Err(refusal) => attempt.error(refusal),
                Ok(()) if attempt.previous().len() > MOST_REDIRECTS => attempt.error("it redirects too often"),
                Ok(()) => attempt.follow(),
            }
        });
        self.client(redirects, SILENCE)
    }

    /// All that can be known of a URL without looking up its name.
    pub fn check(&self, text: &str) -> Result<Url> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && text.len() <= 8000);
        let url = url.context("expected an http or https URL of at most 8000 characters")?;
        self.guard.iter().try_for_each(|guard| guard.ensure_host_allowed(&url)).map(|()| url)
    }

    pub fn post(&self, url: &str) -> Result<RequestBuilder> {
        Ok(self.direct().post(self.check(url)?).timeout(Duration::from_secs(15)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `check` only parses: nothing here is called.
    #[test]
    fn loopback_is_known_however_it_is_spelt() {
        let (closed, open) = (Network::new(Vec::new()), Network::new(vec![parse("127.0.0.1").unwrap()]));
        for host in
            ["127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "[::ffff:127.0.0.1]", "a@127.0.0.1"]
        {
            let url = format!("http://{host}/");
            assert!(closed.check(&url).is_err() && open.check(&url).is_ok(), "{host}");
        }
        for host in ["[::1]", "127.0.0.2", "0", "[64:ff9b::7f00:1]", "[2002:7f00:1::]"] {
            assert!(open.check(&format!("http://{host}/")).is_err(), "{host}");
        }
        assert!(closed.check("https://example.com/hook").is_ok() && closed.check("file:///hook").is_err());
    }
}

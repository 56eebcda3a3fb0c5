//! `nearwire info`: what this host offers, and what the settings are. It contacts no other rank.
#![forbid(unsafe_code)]

use anyhow::{Context, Result, ensure};
use nearwire::bootstrap::Launcher;
use nearwire::{ProviderInfo, Setting, Settings};
use serde_json::{Value, json};
use shm_ring::Segment;

use crate::say;

/// Show this host's transports, providers and devices, and every setting
///
/// For a part that is unavailable, it says why and what to install.
#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Each error is the reason why that part is unavailable.
struct Findings {
    host: String,
    launcher: nearwire::Result<Launcher>,
    shm: Result<()>,
    libfabric: Result<Vec<ProviderInfo>>,
    settings: Vec<Setting>,
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(options: &Options) -> Result<()> {
    let settings = Settings::from_env()?;
    let findings = Findings {
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        launcher: Launcher::detect(&settings),
        shm: try_shared_memory().context("it needs memfd_create and a mounted /proc"),
        libfabric: find_providers(),
        settings: settings.list(),
    };
    Ok(if options.json { say(findings.json()) } else { say(findings.lines().join("\n")) }?)
}

fn try_shared_memory() -> shm_ring::Result<()> {
    let segment = Segment::create("nearwire-info", 4096)?;
    segment.map(0, 4096)?.commit(0..4096)?;
    segment.hold(0).map(drop)
}

fn find_providers() -> Result<Vec<ProviderInfo>> {
    let providers = nearwire::providers()?;
    ensure!(
        !providers.is_empty(),
        "libfabric offers no provider that reaches other hosts: check FI_PROVIDER and that an \
         interface is up, or install a libfabric with the tcp provider (libfabric1 on Debian)"
    );
    Ok(providers)
}

impl Findings {
    fn lines(&self) -> Vec<String> {
        let launcher =
            self.launcher.as_ref().map_or_else(|why| why.to_string(), Launcher::to_string);
        let state = |why: Option<String>| {
            why.map_or("available".into(), |why| format!("unavailable: {why}"))
        };
        let fabric = reason(&self.libfabric)
            .map_or("available".into(), |why| format!("available, by plain TCP only: {why}"));
        let mut lines = vec![
            format!("nearwire {VERSION} on {}", self.host),
            format!("launcher: {launcher}"),
            "\nTransports".into(),
            format!("  shm     {}", state(reason(&self.shm))),
            format!("  fabric  {fabric}"),
        ];
        if let Ok(providers @ [first, ..]) = self.libfabric.as_deref() {
            let (major, minor) = first.libfabric;
            lines.push(format!("\nProviders of libfabric {major}.{minor}, best first"));
            lines.extend(providers.iter().map(
                |ProviderInfo { name, device, address, hardware, .. }| {
                    let address = address.map_or("-".into(), |address| address.to_string());
                    let kind = if *hardware { "adapter" } else { "sockets" };
                    format!("  {name:<16} {device:<12} {kind}  {address}")
                },
            ));
        }
        lines.push("\nSettings".into());
        lines.extend(self.settings.iter().map(
            |Setting { name, value, source, meaning, .. }| {
                format!("  {name:<28} {value:<12} {source}\n      {meaning}")
            },
        ));
        lines
    }

    fn json(&self) -> Value {
        let state = |why: Option<String>| json!({ "available": why.is_none(), "reason": why });
        let providers = self.libfabric.iter().flatten().map(|provider| {
            let (major, minor) = provider.libfabric;
            json!({
                "name": provider.name, "device": provider.device, "address": provider.address,
                "hardware": provider.hardware, "libfabric": format!("{major}.{minor}"),
            })
        });
        let settings = self.settings.iter().map(|setting| {
            json!({
                "name": setting.name, "value": setting.value, "source": setting.source.to_string(),
                "meaning": setting.meaning, "choices": setting.choices,
            })
        });
        json!({
            "version": VERSION,
            "host": self.host,
            "launcher": self.launcher.as_ref().ok().map(Launcher::to_string),
            "launcher_error": reason(&self.launcher),
            "transports": { "shm": state(reason(&self.shm)), "fabric": state(None) },
            "libfabric": state(reason(&self.libfabric)),
            "providers": providers.collect::<Value>(),
            "settings": settings.collect::<Value>(),
        })
    }
}

fn reason<T>(result: &Result<T, impl std::fmt::Display>) -> Option<String> {
    result.as_ref().err().map(|why| format!("{why:#}"))
}

//! Choosing one image of an OCI layout or a `docker save` archive, and unpacking it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use teesched_common::decision::sha256_hex;

use super::store::Store;
use crate::seal::tools::{run, tool};

const REFERENCE: &str = "org.opencontainers.image.ref.name";
/// Bounds the work on indexes that name each other.
const MAX_DESCRIPTORS: usize = 10_000;

struct Image {
    tags: BTreeSet<String>,
    /// Such as `linux/amd64/v2`.
    platform: String,
    /// Names in the store. An archive may list platforms that it does not hold, which have none.
    config: Option<String>,
    layers: Vec<String>,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn texts(value: &Value) -> impl Iterator<Item = String> {
    list(value).filter_map(Value::as_str).map(Into::into)
}

fn platform(of: &Value) -> String {
    let parts = [of["os"].as_str().or(Some("linux")), of["architecture"].as_str()];
    let variant = of["variant"].as_str().filter(|variant| !["", "v1"].contains(variant));
    parts.into_iter().chain([variant]).flatten().collect::<Vec<_>>().join("/")
}

/// Lower is better, and `None` does not run. Without an architecture, the interpreter decides.
fn rank(platform: &str) -> Option<usize> {
    let names = "amd64 x86_64 amd64/v2 amd64/v3 amd64/v4 386".split(' ');
    let mut known = names.map(|name| format!("linux/{name}")).chain(["linux".into()]);
    known.position(|name| name == platform)
}

fn blob(digest: &Value) -> Result<String> {
    let is_digest = |(kind, hex): &(&str, &str)| {
        ["sha256", "sha512"].contains(kind) && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let parts = digest.as_str().and_then(|text| text.split_once(':')).filter(is_digest);
    let (kind, hex) = parts.with_context(|| format!("{digest} is not a digest; copy it again"))?;
    Ok(format!("blobs/{kind}/{hex}"))
}

/// A file that is named after its SHA-256 must have it.
fn checked_json(store: &Store, name: &str) -> Result<Value> {
    let stem = name.rsplit(['/', ':']).next().unwrap_or(name).trim_end_matches(".json");
    let is_whole = stem.len() != 64 || sha256_hex(&store.read(name)?) == stem;
    ensure!(is_whole, "its {name} is damaged; copy it again");
    store.json(name)
}

fn indexed(store: &Store) -> Result<Vec<Image>> {
    let index: Value = store.json("index.json")?;
    let mut ahead = Vec::new();
    for entry in list(&index["manifests"]) {
        let tag = |key| entry["annotations"][key].as_str().map(String::from);
        let tags = [REFERENCE, "io.containerd.image.name"].into_iter().filter_map(tag);
        ahead.push((tags.collect::<BTreeSet<_>>(), entry.clone()));
    }
    let (mut images, mut count) = (Vec::new(), 0);
    while let Some((tags, entry)) = ahead.pop() {
        count += 1;
        ensure!(count + ahead.len() <= MAX_DESCRIPTORS, "it has over {MAX_DESCRIPTORS} manifests");
        let (name, listed) = (blob(&entry["digest"])?, platform(&entry["platform"]));
        // buildx's attestations.
        if listed.starts_with("unknown/") {
            continue;
        }
        if !store.has(&name) {
            images.push(Image { tags, platform: listed, config: None, layers: Vec::new() });
            continue;
        }
        let manifest = checked_json(store, &name)?;
        ahead.extend(list(&manifest["manifests"]).map(|entry| (tags.clone(), entry.clone())));
        let kinds = list(&manifest["layers"]).filter_map(|layer| layer["mediaType"].as_str());
        let kinds: Vec<_> = kinds.collect();
        // Indexes have no config, and signatures have no files.
        if manifest["config"].is_null() || kinds.iter().any(|kind| kind.ends_with("json")) {
            continue;
        }
        if let Some(kind) = kinds.iter().find(|k| !k.contains(".tar") || k.contains("encrypted")) {
            bail!(
                "it has a layer of type {kind:?}; give an image whose layers are plain tar files"
            );
        }
        let config = Some(blob(&manifest["config"]["digest"])?).filter(|name| store.has(name));
        let platform = match &config {
            Some(name) => platform(&checked_json(store, name)?),
            None => listed,
        };
        let layers = list(&manifest["layers"]).map(|layer| blob(&layer["digest"]));
        images.push(Image { tags, platform, config, layers: layers.collect::<Result<_>>()? });
    }
    Ok(images)
}

/// Docker 25 and later write both lists, and only `manifest.json` is sure to have whole tags.
fn images(store: &Store) -> Result<Vec<Image>> {
    ensure!(
        store.has("index.json") || store.has("manifest.json"),
        "it is not a SIF or an image's archive; if it holds a root's files, unpack it and give the directory"
    );
    let mut images = if store.has("index.json") { indexed(store)? } else { Vec::new() };
    if store.has("manifest.json") {
        for entry in list(&store.json("manifest.json")?) {
            let config = entry["Config"].as_str().context("its manifest.json names no Config")?;
            images.push(Image {
                tags: texts(&entry["RepoTags"]).collect(),
                platform: platform(&checked_json(store, config)?),
                config: Some(config.into()),
                layers: texts(&entry["Layers"]).collect(),
            });
        }
    }
    Ok(images)
}

/// `docker.io/library/tools:1.0` is also `tools:1.0` and `1.0`, unless another image is just that.
fn tagged<'a>(images: &'a [Image], tag: &str) -> Vec<&'a Image> {
    let with = |matches: &dyn Fn(&String) -> bool| -> Vec<_> {
        images.iter().filter(|image| image.tags.iter().any(matches)).collect()
    };
    let exact = with(&|name| name == tag);
    let ends = [format!("/{tag}"), format!(":{tag}"), format!("/{tag}:latest")];
    let loose = with(&|name| ends.iter().any(|end| format!("/{name}").ends_with(end)));
    if exact.is_empty() { loose } else { exact }
}

fn choose<'a>(images: &'a [Image], tag: Option<&str>) -> Result<&'a Image> {
    ensure!(!images.is_empty(), "it holds no image; write it again");
    let tags: Vec<_> =
        images.iter().flat_map(|i| &i.tags).collect::<BTreeSet<_>>().into_iter().collect();
    let which = format!("name one of its images, as --root PATH:TAG; its tags are {tags:?}");
    let named = tag.map_or_else(|| images.iter().collect(), |tag| tagged(images, tag));
    ensure!(!named.is_empty(), which);
    let held: Vec<_> = named.into_iter().filter(|image| image.config.is_some()).collect();
    ensure!(!held.is_empty(), "it lacks the image that its index names; copy it again");
    let is_best = |image: &&Image| {
        let rivals = held.iter().filter(|other| other.tags == image.tags);
        let best = rivals.filter_map(|other| rank(&other.platform)).min();
        best.is_some() && rank(&image.platform) == best
    };
    let mut fit = held.iter().copied().filter(is_best);
    let Some(first) = fit.next() else {
        let platforms: BTreeSet<_> = held.iter().map(|image| &*image.platform).collect();
        let platforms = Vec::from_iter(platforms).join(" and ");
        bail!("it is for {platforms}; build or save it with --platform linux/amd64");
    };
    ensure!(fit.all(|other| other.config == first.config), which);
    Ok(first)
}

/// Makes `tree`, and returns the image's variables. Both paths are absolute.
pub fn unpack(
    store: &Store,
    tag: Option<&str>,
    scratch: &Path,
    tree: &Path,
) -> Result<Vec<String>> {
    let images = images(store)?;
    let image = choose(&images, tag)?;
    let config: Value = store.json(image.config.as_deref().unwrap_or_default())?;
    let digests: Vec<_> = list(&config["rootfs"]["diff_ids"]).collect();
    ensure!(digests.len() == image.layers.len(), "its lists of layers differ; write it again");

    // umoci applies the layers and checks their digests. It knows few of the forms, so it gets a
    // layout of its own, with one uncompressed image.
    let layout = scratch.join("layout");
    for kind in ["sha256", "sha512"] {
        fs::create_dir_all(layout.join("blobs").join(kind))?;
    }
    let describe = |kind: &str, digest: &Value| -> Result<Value> {
        let size = layout.join(blob(digest)?).metadata()?.len();
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({"mediaType": kind, "digest": digest, "size": size}))
    };
    let add = |kind, content: Value| -> Result<Value> {
        let text = content.to_string();
        let digest = json!(format!("sha256:{}", sha256_hex(text.as_bytes())));
        fs::write(layout.join(blob(&digest)?), text)?;
        describe(kind, &digest)
    };
    let mut layers = Vec::new();
    for (name, digest) in image.layers.iter().zip(&digests) {
        store.extract(name, &layout.join(blob(digest)?))?;
        layers.push(describe("layer.v1.tar", digest)?);
    }
    let rootfs = json!({"type": "layers", "diff_ids": digests});
    let own =
        add("config.v1+json", json!({"os": "linux", "architecture": "amd64", "rootfs": rootfs}))?;
    let mut manifest =
        add("manifest.v1+json", json!({"schemaVersion": 2, "config": own, "layers": layers}))?;
    manifest["annotations"] = json!({REFERENCE: "root"});
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    fs::write(layout.join("index.json"), index.to_string())?;
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#)?;
    let words = ["--log=error", "raw", "unpack", "--rootless", "--image", "layout:root"];
    run(tool("umoci", "umoci")?.args(words).arg(tree).current_dir(scratch))?;
    fs::remove_dir_all(layout)?;
    Ok(texts(&config["config"]["Env"]).collect())
}

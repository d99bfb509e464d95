//! Builds bundles from local files, and deletes those that the hub no longer needs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use anyhow::{anyhow, ensure};
use serde_json::{Value, json};

use super::renderer::{block_on_thread, get_renderer};
use crate::api::application::{get_reference_namespace, is_application_key};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, KnownResource};
use crate::application::bundle::{
    BUNDLE_LABEL, build_chunk_secrets, compute_bundle_digest, pack_manifests,
};
use crate::cli::input::ManifestArgs;
use crate::manifest::{ManifestDocument, SourceLocation};
use crate::runtime::client::{self, ApiRequest, Client, ListQuery};
use crate::runtime::stderr::print_stderr;

/// The unreferenced bundles that a namespace retains for each application in it, since a member can
/// still be on an earlier revision.
const RETAINED_BUNDLE_COUNT: usize = 10;
const PATH_FIELD: &str = "spec.source.bundle.path";

/// Packs the manifests or the kustomization in `input`.
pub(super) fn pack_manifest_input(input: &ManifestArgs) -> anyhow::Result<Vec<u8>> {
    let documents = input.to_sources().load_documents()?;
    ensure!(
        !documents.is_empty(),
        "the application's source has no objects"
    );
    let objects = documents.into_iter().map(|document| document.object);
    pack_manifests(objects.collect()).map_err(|cause| anyhow!(cause))
}

/// Packs the chart, kustomization or manifests at `path`.
fn pack_path(path: &Path) -> anyhow::Result<Vec<u8>> {
    let has_file = |name: &str| path.join(name).is_file();
    if has_file("Chart.yaml") || path.extension().is_some_and(|extension| extension == "tgz") {
        return block_on_thread(async { Ok(get_renderer()?.package_chart(path).await?) });
    }
    let mut input = ManifestArgs::default();
    if ["kustomization.yaml", "kustomization.yml", "Kustomization"]
        .into_iter()
        .any(has_file)
    {
        input.kustomization = Some(path.to_owned());
    } else {
        input.files.push(path.to_owned());
        input.recursive = true;
    }
    pack_manifest_input(&input)
}

/// Sets the source of `application` to the bundle `archive`, and returns the bundle's Secrets.
pub(crate) fn attach_bundle(application: &mut Value, archive: &[u8]) -> Vec<Value> {
    application["spec"]["source"]["bundle"] = json!({"digest": compute_bundle_digest(archive)});
    // An Application without a namespace gets the default one later, as its Secrets then do.
    let is_cluster_scoped = application.kind() == api::CLUSTER_APPLICATION.kind;
    let namespace = if is_cluster_scoped {
        SYSTEM_NAMESPACE
    } else {
        application.namespace()
    };
    build_chunk_secrets(namespace, archive)
}

/// Replaces each application's `spec.source.bundle.path`, which is relative to its file, with the
/// digest of that path's bundle, and appends the bundle's Secrets.
pub(crate) fn resolve_bundle_paths(documents: &mut Vec<ManifestDocument>) -> anyhow::Result<()> {
    let mut chunks = Vec::new();
    let mut chunk_keys = HashSet::new();
    for ManifestDocument { object, location } in documents.iter_mut() {
        let bundle = &object["spec"]["source"]["bundle"];
        if bundle["path"].is_null() || !is_application_key(&object.to_key()) {
            continue;
        }
        let create_error = |cause: String| {
            let message = format!("{}: {PATH_FIELD}: {cause}", object.to_key());
            location.locate_field(PATH_FIELD).create_error(message)
        };
        let is_only_field = bundle.as_object().is_some_and(|fields| fields.len() == 1);
        let path = bundle["path"]
            .as_str()
            .filter(|_| is_only_field)
            .ok_or_else(|| {
                create_error("must be a string, and the only field of bundle".to_owned())
            })?;
        let directory = Path::new(&*location.file).parent().unwrap_or(Path::new(""));
        let archive =
            pack_path(&directory.join(path)).map_err(|error| create_error(format!("{error:#}")))?;
        for object in attach_bundle(object, &archive) {
            if chunk_keys.insert(object.to_key()) {
                let location = SourceLocation::from_name(&location.file);
                chunks.push(ManifestDocument { object, location });
            }
        }
    }
    documents.extend(chunks);
    Ok(())
}

/// Deletes the oldest unreferenced bundles beside `applications`. A failure is only a warning, since
/// the next call repeats the work.
pub(crate) async fn delete_unused_bundles<'a>(
    hub: &Client,
    applications: impl IntoIterator<Item = &'a ObjectKey>,
) {
    let scopes: BTreeSet<_> = applications
        .into_iter()
        .map(|key| (key.namespace(), get_reference_namespace(key)))
        .collect();
    for (namespace, bundle_namespace) in scopes {
        if let Err(error) = delete_namespace_bundles(hub, namespace, bundle_namespace).await {
            print_stderr!(
                "warning: cannot delete the unused bundles in {bundle_namespace}: {error}"
            );
        }
    }
}

/// `namespace` is empty for ClusterApplications.
async fn delete_namespace_bundles(
    hub: &Client,
    namespace: &str,
    bundle_namespace: &str,
) -> Result<(), client::Error> {
    let build_query = |resource: KnownResource| ListQuery {
        namespace: bundle_namespace.to_owned(),
        ..ListQuery::new(resource)
    };
    // Listed first, so that a bundle is not newer than the list of its users.
    let chunk_query = ListQuery {
        label_selector: BUNDLE_LABEL.to_owned(),
        metadata_only: true,
        ..build_query(api::SECRET)
    };
    let chunks = hub.list_objects(&chunk_query).await?;
    if chunks.is_empty() {
        return Ok(());
    }
    let (application_kind, policy_kind) = match namespace {
        "" => (api::CLUSTER_APPLICATION, api::CLUSTER_OVERRIDE_POLICY),
        _ => (api::APPLICATION, api::OVERRIDE_POLICY),
    };
    let applications = hub.list_objects(&build_query(application_kind)).await?;
    let policies = hub.list_objects(&build_query(policy_kind)).await?;
    for chunk in select_expired_chunks(&chunks, &applications, &policies) {
        let path = client::build_object_path(api::SECRET, bundle_namespace, chunk.name());
        let request = ApiRequest::delete(path, Some(chunk.get_metadata_field("uid")));
        client::ignore_not_found(hub.send_request(request).await)?;
    }
    Ok(())
}

/// An override policy can reference a bundle too, by patching the digest.
fn select_expired_chunks<'a>(
    chunks: &'a [Value],
    applications: &[Value],
    policies: &[Value],
) -> Vec<&'a Value> {
    let specs = applications.iter().chain(policies);
    let references: String = specs.map(|object| object["spec"].to_string()).collect();
    let mut bundles: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
    for chunk in chunks {
        let id = chunk.get_label(BUNDLE_LABEL).unwrap_or_default();
        if chunk.name().starts_with("pennant-bundle-") && !references.contains(id) {
            bundles.entry(id).or_default().push(chunk);
        }
    }
    let mut bundles: Vec<_> = bundles.into_values().collect();
    bundles.sort_by_key(|chunks| std::cmp::Reverse(chunks[0].resource_version()));
    let retained_count = RETAINED_BUNDLE_COUNT * applications.len();
    bundles.into_iter().skip(retained_count).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_unreferenced_bundles_expire() {
        let mut application = json!({"metadata": {"namespace": "shop"}});
        let mut chunks = Vec::new();
        for version in (1..=14u8).rev() {
            chunks.extend(attach_bundle(&mut application, &[version]));
            chunks.last_mut().unwrap()["metadata"]["resourceVersion"] = version.to_string().into();
        }
        let policy = json!({"spec": {"value": compute_bundle_digest(&[2])}});
        let expired = select_expired_chunks(&chunks, &[application], &[policy]);
        let versions: Vec<_> = expired
            .iter()
            .map(|chunk| chunk.resource_version())
            .collect();
        assert_eq!(versions, [4, 3]);
        assert_eq!(select_expired_chunks(&chunks, &[], &[]).len(), 14);
    }
}

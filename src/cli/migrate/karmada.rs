//! Access to the Karmada control plane. The only write renames the token key of member Secrets.

use std::collections::HashSet;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::autoscaling::{CRON_FEDERATED_HPA, FEDERATED_HPA};
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, get_api_group};
use crate::api::{self, KnownResource};
use crate::cli::clients::is_lease_active;
use crate::cli::objects::resource_args;
use crate::cli::preview::live;
use crate::manifest::get_defined_kind;
use crate::preview::migration::KarmadaExport;
use crate::propagation::plan::PlanContext;
use crate::runtime::client::{
    ApiRequest, Client, DiscoveryResult, ListQuery, METADATA_ONLY, ServedResource,
    build_object_path,
};
use crate::runtime::cluster_uid::read_cluster_uid;

const WORK: KnownResource = KnownResource {
    api_version: "work.karmada.io/v1alpha1",
    kind: "Work",
    plural: "works",
    namespaced: true,
};
/// Karmada reads the key `token`, so moving the value to this key disables it reversibly.
const DISABLED_TOKEN_KEY: &str = "token.taken-by-pennant";
/// The same for the key of an agent's kubeconfig.
pub(super) const DISABLED_KEY_SUFFIX: &str = ".taken-by-pennant";

/// Whether Karmada can authenticate to a member, or its agent to Karmada.
#[derive(Clone, Copy)]
pub(crate) enum TokenState {
    Enabled,
    Disabled,
}
pub(crate) struct KarmadaControlPlane {
    client: Client,
    discovery: DiscoveryResult,
    /// The `kube-system` UID of Karmada's API server.
    pub(crate) cluster_uid: String,
}

impl KarmadaControlPlane {
    pub(crate) async fn from_client(client: Client) -> anyhow::Result<Self> {
        let discovery = client
            .discover_resources()
            .await
            .context("API discovery failed on Karmada")?;
        let is_served = |kind: KnownResource| {
            resource_args::find_resource(&discovery, kind.api_version, kind.kind).is_some()
        };
        ensure!(
            is_served(WORK),
            "the API server selected by --from is not Karmada: it does not serve the Work kind"
        );
        ensure!(
            is_served(api::CLUSTER),
            "Karmada serves no Clusters: karmada-aggregated-apiserver must be running"
        );
        Ok(Self {
            cluster_uid: read_cluster_uid(&client)
                .await
                .context("cannot read Karmada's cluster UID")?,
            client,
            discovery,
        })
    }

    async fn list_objects(&self, kind: impl Into<ServedResource>) -> anyhow::Result<Vec<Value>> {
        let query = ListQuery::new(kind);
        if resource_args::find_resource(
            &self.discovery,
            &query.resource.api_version,
            &query.resource.kind,
        )
        .is_none()
        {
            return Ok(Vec::new());
        }
        self.client
            .list_objects(&query)
            .await
            .with_context(|| format!("cannot list Karmada's {}", query.resource.plural))
    }

    /// Reads the policies, the objects that they can select or depend on, their CRDs, and the
    /// Works.
    pub(crate) async fn export_objects(&self) -> anyhow::Result<KarmadaExport> {
        let mut objects = live::read_karmada_inputs(&self.client)
            .await
            .context("cannot read Karmada's policies and templates")?;
        let keys: HashSet<_> = objects.iter().map(Value::to_key).collect();
        let kinds: HashSet<_> = keys.iter().map(ObjectKey::group_kind).collect();
        let is_needed = |crd: &Value| {
            !keys.contains(&crd.to_key())
                && get_defined_kind(crd).is_some_and(|kind| kinds.contains(&kind))
        };
        objects.extend(
            self.list_objects(api::CRD)
                .await?
                .into_iter()
                .filter(is_needed),
        );
        for kind in [api::CLUSTER_TAINT_POLICY, FEDERATED_HPA, CRON_FEDERATED_HPA] {
            objects.extend(self.list_objects(kind).await?);
        }
        Ok(KarmadaExport {
            objects,
            works: self.list_objects(WORK).await?,
        })
    }

    /// Lists objects of Karmada kinds that the hub lacks. One-time WorkloadRebalancers are ignored.
    pub(crate) async fn list_unsupported_objects(&self) -> anyhow::Result<Vec<ObjectKey>> {
        let migrated_kinds = [
            WORK,
            api::RESOURCE_BINDING,
            api::CLUSTER_RESOURCE_BINDING,
            api::CLUSTER_TAINT_POLICY,
            FEDERATED_HPA,
            CRON_FEDERATED_HPA,
        ];
        let is_unsupported = |resource: &&ServedResource| {
            get_api_group(&resource.api_version).ends_with(".karmada.io")
                && resource.kind != "WorkloadRebalancer"
                && !migrated_kinds
                    .iter()
                    .chain(&PlanContext::KINDS)
                    .any(|kind| kind.to_group_kind() == resource.group_kind())
        };
        let mut keys = Vec::new();
        for resource in
            resource_args::iter_deletable_resources(&self.discovery).filter(is_unsupported)
        {
            keys.extend(
                self.list_objects(resource.clone())
                    .await?
                    .iter()
                    .map(Value::to_key),
            );
        }
        Ok(keys)
    }

    /// Fails while karmada-controller-manager is running, since it could still write to members.
    pub(crate) async fn check_controller_stopped(&self) -> anyhow::Result<()> {
        let name = "karmada-controller-manager";
        let lease = self
            .client
            .get_object(build_object_path(api::LEASE, "karmada-system", name))
            .await
            .with_context(|| format!("cannot read Lease karmada-system/{name}"))?;
        let is_running = lease.is_some_and(|lease| is_lease_active(&lease, Timestamp::now()));
        ensure!(
            !is_running,
            "{name} still holds its Lease: scale it to zero, and wait 30 s for the Lease to expire"
        );
        Ok(())
    }

    /// Fails while the karmada-agent of `cluster` is running, since it writes with its own credential.
    pub(crate) async fn check_agent_stopped(&self, cluster: &str) -> anyhow::Result<()> {
        let path = build_object_path(api::LEASE, CLUSTER_NAMESPACE, cluster);
        let lease = (self.client.get_object(path).await)
            .with_context(|| format!("cannot read Lease {CLUSTER_NAMESPACE}/{cluster}"))?;
        ensure!(
            !lease.is_some_and(|lease| is_lease_active(&lease, Timestamp::now())),
            "the karmada-agent of {cluster} still renews its Lease: scale it to zero on the member, \
             and wait 45 s for the Lease to expire"
        );
        Ok(())
    }

    /// Reads the credential Secret of `cluster`, with a disabled token moved back to the key
    /// `token`.
    pub(crate) async fn read_member_credential(&self, cluster: &str) -> anyhow::Result<Value> {
        let cluster: Value = self
            .client
            .request_json(ApiRequest::get(build_object_path(
                api::CLUSTER,
                "",
                cluster,
            )))
            .await?;
        let get_secret_ref_field = |field: &str| {
            cluster["spec"]["secretRef"][field]
                .as_str()
                .with_context(|| format!("spec.secretRef.{field} is not set"))
        };
        let secret = self
            .client
            .get_object(build_object_path(
                api::SECRET,
                get_secret_ref_field("namespace")?,
                get_secret_ref_field("name")?,
            ))
            .await?;
        let mut secret = secret.context("the Secret in spec.secretRef does not exist")?;
        if let Some(Value::Object(data)) = secret.get_mut("data")
            && let Some(token) = data.remove(DISABLED_TOKEN_KEY)
        {
            data.entry("token").or_insert(token);
        }
        Ok(secret)
    }

    /// Enables or disables the token in `secret`. A restarted Karmada cannot use a disabled token.
    pub(crate) async fn set_token_state(
        &self,
        secret: &Value,
        state: TokenState,
    ) -> anyhow::Result<()> {
        let (old_key, new_key) = match state {
            TokenState::Enabled => (DISABLED_TOKEN_KEY, "token"),
            TokenState::Disabled => ("token", DISABLED_TOKEN_KEY),
        };
        let patch = json!({"data": {old_key: null, new_key: secret["data"]["token"]}});
        let request = ApiRequest::merge_patch(
            build_object_path(api::SECRET, secret.namespace(), secret.name()),
            &patch,
        )
        .with_accept(METADATA_ONLY);
        self.client
            .send_request(request)
            .await
            .map(drop)
            .with_context(|| format!("cannot patch {} on Karmada", secret.to_key()))
    }
}

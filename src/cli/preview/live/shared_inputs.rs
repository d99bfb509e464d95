//! Reads the plan inputs outside a tenant's namespace through the gateway.

use http::StatusCode;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::NamespaceScope;
use crate::api;
use crate::cli::clients::gateway::GatewayConnection;
use crate::cli::objects::lookup::build_name_selector;
use crate::runtime::client::{ApiRequest, Client, Error, ListQuery, METADATA_ONLY, ServedResource};
use crate::runtime::stderr::print_stderr;

/// Connects to the gateway on first use.
#[derive(Default)]
pub(super) struct SharedInputSource(OnceCell<Client>);

impl SharedInputSource {
    /// Returns the client on which to repeat a list in `listed_namespace` that failed with `error`.
    /// Returns `error` unless it is a 403 from outside the only namespace of `scope`.
    pub(super) async fn get_fallback_client(
        &self,
        hub: &Client,
        scope: &NamespaceScope,
        listed_namespace: &str,
        error: Error,
    ) -> Result<&Client, Error> {
        let namespace = match scope {
            NamespaceScope::Namespaces(names) if names.len() == 1 => names.first(),
            _ => None,
        };
        let Some(namespace) = namespace
            .filter(|name| error.is_forbidden() && !name.is_empty() && *name != listed_namespace)
        else {
            return Err(error);
        };
        let connect = async || {
            let gateway = GatewayConnection::discover_endpoint(hub).await?;
            gateway.build_plan_input_client(namespace)
        };
        (self.0.get_or_try_init(connect).await).map_err(|cause| {
            Error::from_status(StatusCode::FORBIDDEN, format!("{error}; {cause:#}"))
        })
    }

    /// Reads the CRD `name`, whose read on `hub` failed with `error`. `None` on any failure.
    pub(super) async fn read_crd(
        &self,
        hub: &Client,
        scope: &NamespaceScope,
        name: &str,
        error: Error,
    ) -> Option<Value> {
        let query = ListQuery {
            field_selector: build_name_selector(name),
            ..ListQuery::new(api::CRD)
        };
        let gateway = self.get_fallback_client(hub, scope, "", error).await.ok()?;
        gateway.list_objects(&query).await.ok()?.pop()
    }
}

/// Returns `scope`, or only `namespace` if the caller cannot read cluster-scoped bindings.
pub(crate) async fn narrow_scope_for_tenant(
    hub: &Client,
    scope: NamespaceScope,
    namespace: &str,
) -> NamespaceScope {
    let path = ServedResource::from(api::CLUSTER_RESOURCE_BINDING).build_collection_path("");
    let request = ApiRequest::get(path)
        .with_param("limit", "1")
        .with_accept(METADATA_ONLY);
    // The reads that follow report any other error.
    if !hub
        .send_request(request)
        .await
        .is_err_and(|error| error.is_forbidden())
    {
        return scope;
    }
    if let NamespaceScope::All = scope {
        print_stderr!(
            "note: only namespace {namespace} is read, since you cannot read the whole hub"
        );
    }
    NamespaceScope::from_namespaces([namespace])
}

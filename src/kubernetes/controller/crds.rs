//! The CustomResourceDefinitions of the entry kinds. Their schemas are traced from the model, so the two cannot differ.

use kube::api::ApiResource;
use serde::de::value::{Error, StrDeserializer};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};

use crate::model::Kind;

pub fn resource(kind: Kind) -> ApiResource {
    let singular = kind.name().to_lowercase();
    let ending = match kind {
        Kind::Mesh => "es",
        _ if singular.ends_with('s') => "",
        _ => "s",
    };
    super::api::resource("consul.hashicorp.com/v1alpha1", kind.name(), &format!("{singular}{ending}"))
}

pub fn definition(kind: Kind) -> Value {
    let (ApiResource { group, version, plural, .. }, mut spec) = (resource(kind), Value::Null);
    kind.deserialize_spec(Tracer(&mut spec)).expect("the tracer offers whatever is asked for");
    let text = json!({"type": "string"});
    let number = json!({"type": "integer"});
    let time = json!({"type": "string", "format": "date-time", "nullable": true});
    let condition = json!({"type": "object", "required": ["type", "status"], "properties": {
        "type": text, "status": text, "reason": text, "message": text,
        "lastTransitionTime": time, "observedGeneration": number,
    }});
    let status = json!({"type": "object", "properties": {
        "conditions": {"type": "array", "items": condition}, "lastSyncedTime": time, "observedGeneration": number,
    }});
    let column = |name: &str, kind: &str, path: &str| json!({"name": name, "type": kind, "jsonPath": path});
    let holds = |name: &str| column(name, "string", &format!(".status.conditions[?(@.type==\"{name}\")].status"));
    let short_names: Vec<_> = [kind.native_name()].into_iter().filter(|name| name.contains('-')).collect();
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.name().to_lowercase(), "shortNames": short_names},
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    holds("Synced"),
                    holds("Applied"),
                    column("Last Synced", "date", ".status.lastSyncedTime"),
                    column("Age", "date", ".metadata.creationTimestamp"),
                ],
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}},
            }],
        },
    })
}

/// A deserializer that records the schema of whatever a type asks for, and feeds it placeholder values.
struct Tracer<'a>(&'a mut Value);

macro_rules! scalars {
    ($($method:ident $type:literal $visit:ident($blank:expr),)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            *self.0 = json!({"type": $type});
            visitor.$visit($blank)
        }
    )*};
}

impl<'de> Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    scalars! {
        deserialize_bool "boolean" visit_bool(false),
        deserialize_u16 "integer" visit_u64(0),
        deserialize_u32 "integer" visit_u64(0),
        deserialize_u64 "integer" visit_u64(0),
        deserialize_f64 "number" visit_u64(0),
        deserialize_string "string" visit_str(""),
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = json!({"type": "array"});
        visitor.visit_seq(Parts { names: &["items"], schemas: self.0 })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = json!({"type": "object"});
        let map = visitor.visit_map(Parts { names: &["additionalProperties"], schemas: self.0 })?;
        if self.0["additionalProperties"].is_null() {
            *self.0 = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        }
        Ok(map)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = json!({"type": "object"});
        visitor.visit_map(Parts { names, schemas: &mut self.0["properties"] })
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 char str bytes byte_buf unit unit_struct tuple tuple_struct enum identifier ignored_any
    }
}

/// Offers each name once, and keeps the schema of its value under it.
struct Parts<'a> {
    names: &'static [&'static str],
    schemas: &'a mut Value,
}

impl<'de> SeqAccess<'de> for Parts<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.names.split_off_first().map(|name| seed.deserialize(Tracer(&mut self.schemas[*name]))).transpose()
    }
}

impl<'de> MapAccess<'de> for Parts<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.names.first().map(|name| seed.deserialize(StrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_element_seed(seed)?.ok_or_else(|| serde::de::Error::custom("a key has no value"))
    }
}

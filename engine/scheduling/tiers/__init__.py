"""The accounts of KV that has left the device. An engine with no tier runs none of this."""

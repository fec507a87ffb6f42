"""The protocols of standard chat front ends. `turns` and `chats` hold what the two have in common."""

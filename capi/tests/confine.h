/* Puts the calling thread under a filter that kills the process, as systemd's SystemCallFilter= does.
 * It takes calls and systemd's own sets, such as "@system-service,~@resources,mbind". */
void confine(const char *sets);

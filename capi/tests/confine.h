/* Puts the calling thread under a filter that kills the process, as systemd's SystemCallFilter= does.
 * The sets are systemd's own, such as "@system-service,~@resources". */
void confine(const char *sets);

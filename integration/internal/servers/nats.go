package servers

// NATS starts a NATS server with JetStream. The args are nats-server's. URL is
// a nats:// URL.
func NATS(args ...string) (*Server, error) {
	return launch("nats", func(s *Server) error {
		program, err := find("nats-server", "nats-server")
		s.URL = "nats://" + s.Addr
		s.argv = append([]string{program, "-a", loopback, "-p", s.port, "-js", "-sd", s.dir}, args...)
		s.ready = func() error { return s.expect("", `"jetstream":true`) }
		return err
	})
}

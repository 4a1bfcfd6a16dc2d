package servers

import (
	"strings"
)

// RabbitMQ starts a RabbitMQ node with no plugins and a port mapper of its own.
// Each setting is a line of rabbitmq.conf. URL is an amqp:// URL.
func RabbitMQ(settings ...string) (*Server, error) {
	return launch("rabbitmq", func(s *Server) error {
		program, err := find("rabbitmq-server", "rabbitmq-server")
		if err != nil {
			return err
		}
		mapper, err := epmd()
		if err != nil {
			return err
		}
		s.held = append(s.held, mapper)
		distribution, err := s.reservePort()
		if err != nil {
			return err
		}
		s.URL = "amqp://guest:guest@" + s.Addr + "/"
		s.argv = []string{program, "-noinput"}
		s.env = []string{
			"RABBITMQ_ALLOW_INPUT=1", // makes the script exec Erlang, which then gets our signals
			"RABBITMQ_NODENAME=rabbit" + s.port + "@localhost",
			"RABBITMQ_DIST_PORT=" + distribution,
			"RABBITMQ_CONF_ENV_FILE=" + s.path("env.conf"),
			"RABBITMQ_CONFIG_FILE=" + s.path("rabbitmq.conf"),
			"RABBITMQ_ADVANCED_CONFIG_FILE=" + s.path("advanced.config"),
			"RABBITMQ_ENABLED_PLUGINS_FILE=" + s.path("plugins"),
			"RABBITMQ_MNESIA_BASE=" + s.path("data"),
			"RABBITMQ_LOG_BASE=" + s.dir,
			"RABBITMQ_LOGS=-",
			"ERL_EPMD_PORT=" + mapper.port,
			// Idle schedulers spin by default, which starves the rest of a small machine.
			"ERL_FLAGS=-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
		}
		s.ready = func() error { return s.expect("AMQP\x00\x00\x09\x01", "RabbitMQ") }
		conf := "listeners.tcp.default = " + s.Addr + "\n" + strings.Join(settings, "\n") + "\n"
		return s.write("rabbitmq.conf", conf)
	})
}

// epmd starts Erlang's port mapper. Left to Erlang, it would be a daemon that
// outlives the node.
func epmd() (*Server, error) {
	return launch("epmd", func(s *Server) error {
		program, err := find("epmd", "erlang-base")
		s.argv = []string{program, "-address", loopback, "-port", s.port}
		s.ready = func() error { return s.expect("\x00\x01n", "\x00\x00") } // list the nodes
		return err
	})
}
